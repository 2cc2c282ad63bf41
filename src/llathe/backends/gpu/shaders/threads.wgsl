// Numbers a workgroup's threads so that a subgroup, whatever its size, has consecutive ones.
// That takes full subgroups, which are checked when a device opens.
struct Thread {
# if subgroups
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) lanes: u32,
    @builtin(subgroup_invocation_id) lane: u32,
# else
    @builtin(local_invocation_index) index: u32,
# endif
}

fn index_of(thread: Thread) -> u32 {
# if subgroups
    return thread.subgroup * thread.lanes + thread.lane;
# else
    return thread.index;
# endif
}
