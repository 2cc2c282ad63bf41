"""Data-parallel serving: several replicas of a model behind one address, on Ray Serve.

The front is a reverse proxy with the socket, the keys and the access log. It hands each request to
a replica, which runs a single server's routes. Ray Serve places the replicas, carries their
messages and replaces those that die.
"""
