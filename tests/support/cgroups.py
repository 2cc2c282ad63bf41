"""Stand-ins for Linux's control groups."""

V2 = "30 1 0:26 {root} {at} rw,nosuid shared:4 - cgroup2 cgroup2 rw"


def process_in(folder, membership, mount, files, root="/"):
    """A stand-in for /proc/self, and the tree of groups that it mounts."""
    for name, text in files.items():
        (folder / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "tree" / name).write_text(f"{text}\n")
    (folder / "cgroup").write_text(f"5:cpuset:/other\n{membership}\n")
    line = mount.format(root=root, at=folder / "tree")
    (folder / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4  rw\n{line}\n")
    return folder
