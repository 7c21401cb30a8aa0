from benchmarks.start_steps import count_steps

CALLS = r"""
execve("/firecracker", ["/firecracker"], 0x7ffd /* 0 vars */) = 0
execve("/absent", ["/absent"], 0x7ffd /* 0 vars */) = -1 ENOENT (No such file or directory)
mount("jail", "/jail", "tmpfs", MS_NOSUID, "mode=0700") = 0
umount2("old_root", MNT_DETACH)         = 0
write(33</sys/fs/cgroup/aenv-1/firecracker-a/pids.max>, "33", 2) = 2
write(2</server.log>, "/sys/fs/cgroup/", 15) = 15
ioctl(36</volume/private/a>, BTRFS_IOC_CLONE or FICLONE, 33) = 0
copy_file_range(3</a>, NULL, 4</b>, NULL, 1073741824, 0) = -1 EXDEV (Invalid cross-device link)
sendfile(4</b>, 3</a>, NULL, 2147479552) = 2892072
sendfile(4</b>, 3</a>, NULL, 2147479552) = 0
sendto(36<socket:[2949]>, "PUT /snapshot/load HTTP/1.1\r\nCon"..., 96, 0, NULL, 0) = 96
sendto(39<socket:[3081]>, "CONNECT 2\n", 10, 0, NULL, 0) = 10
ppoll([{fd=4<pipe:[2875]>, events=POLLIN}], 1, {tv_sec=0, tv_nsec=479000}, NULL, 8) = 0 (Timeout)
poll([{fd=39<socket:[3081]>, events=POLLIN}], 1, 5) = 0 (Timeout)
poll([{fd=39<socket:[3081]>, events=POLLOUT}], 1, 5) = 1 ([{fd=39, revents=POLLOUT}])
poll([{fd=0</null>, events=0}], 1, 0)   = 0 (Timeout)
nanosleep({tv_sec=0, tv_nsec=0}, 0x7ffd) = 0
clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, {tv_sec=81, tv_nsec=5}, NULL) = 0
"""


def test_steps_are_counted_from_straces_lines():
    assert count_steps(CALLS.splitlines()) == {
        "programs run": 1,
        "mount calls": 2,
        "cgroup writes": 1,
        "files cloned": 1,
        "bytes copied": 2892072,
        "requests to Firecracker": 1,
        "connections to the guest": 1,
        "sleeps and expired waits": 3,
    }
