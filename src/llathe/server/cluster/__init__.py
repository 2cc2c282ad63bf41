"""Several machines behind one address.

The front keeps the socket, the keys and the log, and hands each request to a replica, which is the
API of a single server. Ray Serve places the replicas, carries their messages and replaces the dead.
"""
