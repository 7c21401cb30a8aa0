// Starts the sizer: a process beside each sandbox that reports the sandbox's memory and cores, where
// the kernel would report the host's. It needs no server, and ends when the sandbox's mounts have gone.
#include "launcher.h"

#include <pthread.h>
#include <sys/prctl.h>

enum { SET_FLAG = 0, SET_STRING = 1, CREATE = 6, READ_ONLY_AND_INERT = 0xf, CLOSE_ON_EXEC = 1 };
enum { FUSE_DEVICE = 3, SOCKET = 4, CPU_SHARE = 4, CPU_BURST_NS = 200000000 };

static int mount_fd, socket_fd;

int64_t now_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

// The sandbox does not pay for the sizer's CPU time, so each thread is held to a quarter of a core.
void throttle(void) {
    static __thread int64_t used, paid_until;
    int64_t now = now_ns(CLOCK_MONOTONIC), earlier = used;
    used = now_ns(CLOCK_THREAD_CPUTIME_ID);
    paid_until = (paid_until > now ? paid_until : now) + CPU_SHARE * (used - earlier);
    int64_t wait = paid_until - now - CPU_SHARE * CPU_BURST_NS;
    if (wait > 0) usleep(wait / 1000);
}

static int make_mount(int device) {
    const char *settings[][2] = {
        {"source", "aenv"}, {"fd", text("%d", device)}, {"rootmode", "40000"}, {"user_id", "0"}, {"group_id", "0"},
        {"allow_other"},    {"ro"},
    };
    int context = check(syscall(SYS_fsopen, "fuse", CLOSE_ON_EXEC), "use FUSE");
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        check(syscall(SYS_fsconfig, context, settings[i][1] ? SET_STRING : SET_FLAG, settings[i][0], settings[i][1], 0),
              "set FUSE's %s", settings[i][0]);
    check(syscall(SYS_fsconfig, context, CREATE, NULL, NULL, 0), "make a FUSE file system");
    int tree = check(syscall(SYS_fsmount, context, CLOSE_ON_EXEC, READ_ONLY_AND_INERT), "mount a FUSE file system");
    close(context);
    return tree;
}

// A guest can pass sysinfo a mapping of one of the FUSE files, so sysinfo needs a thread of its own.
static _Noreturn void run_sizer(int device) {
    for (int nth = 0; option("sizer_join", nth); nth++) write_file(option("sizer_join", nth), "0");
    check(setsid() | chdir("/") | prctl(PR_SET_NAME, "aenv-sizer"), "detach the sizer");
    check(dup2(device, FUSE_DEVICE) | dup2(socket_fd, SOCKET), "move the sizer's descriptors");
    syscall(SYS_close_range, SOCKET + 1, ~0U, 0);
    pthread_t thread;
    errno = pthread_create(&thread, NULL, serve_sysinfo, (void *)SOCKET);
    check(errno ? -1 : 0, "start the sizer's thread");
    errno = option("shared_bytes", 0) ? pthread_create(&thread, NULL, keep_limit, NULL) : 0;
    check(errno ? -1 : 0, "start the sizer's thread");
    // Whoever started the launcher waits for its output to close.
    int null = check(open("/dev/null", O_RDWR), "open /dev/null");
    for (int fd = 0; fd <= 2; fd++) dup2(null, fd);
    close(null);
    serve_size_files(FUSE_DEVICE);
}

void start_sizer(void) {
    int device = check(open("/dev/fuse", O_RDWR | O_CLOEXEC), "open /dev/fuse");
    socket_fd = check(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "socket");
    mount_fd = make_mount(device);
    if (!clone_into("sizer_cgroup2", 0)) {
        close(mount_fd);
        run_sizer(device);
    }
    close(device);
}

void stage_sizer(void) {
    check(mkdir("size", 0755), "mkdir size");
    attach(mount_fd, "size");
    check(bind(socket_fd, (struct sockaddr *)&SYSINFO_SOCKET, sizeof SYSINFO_SOCKET), "bind the sizer's socket");
    close(socket_fd);
    int filter = check(open(required("sysinfo_filter"), O_RDONLY | O_CLOEXEC), "open the filter of sysinfo");
    copy_program(filter, SYSINFO_FILTER, 0444);
    close(filter);
}
