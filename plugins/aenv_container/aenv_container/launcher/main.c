// Prints the pid of the sandbox's PID 1 once the agent runs, then exits and leaves it detached.
#include "launcher.h"

#include <grp.h>
#include <linux/securebits.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum { LISTENER = 3, MAX_OPEN_FILES = 1 << 20, MFD_EXECUTABLE = 0x10 };

static char **arguments;

const char *option(const char *key, int nth) {
    size_t length = strlen(key);
    for (char **argument = arguments; *argument; argument++)
        if (!strncmp(*argument, key, length) && (*argument)[length] == '=' && nth-- == 0)
            return *argument + length + 1;
    return NULL;
}

const char *required(const char *key) {
    errno = EINVAL;
    check(option(key, 0) ? 0 : -1, "missing argument %s", key);
    return option(key, 0);
}

long check(long result, const char *format, ...) {
    if (result >= 0) return result;
    const char *cause = strerror(errno);
    va_list values;
    va_start(values, format);
    vdprintf(2, format, values);
    dprintf(2, ": %s\n", cause);
    _exit(1);
}

char *text(const char *format, ...) {
    char *result;
    va_list values;
    va_start(values, format);
    check(vasprintf(&result, format, values), "allocate");
    va_end(values);
    return result;
}

void write_file(const char *path, const char *content) {
    int fd = check(open(path, O_WRONLY | O_CLOEXEC), "open %s", path);
    check(write(fd, content, strlen(content)), "write %s", path);
    close(fd);
}

// A sealed copy: the guest cannot reach the host's file, and a memory snapshot holds its own agent.
static int load_agent(void) {
    int source = check(open(required("agent"), O_RDONLY | O_CLOEXEC), "open the agent");
    int flags = MFD_CLOEXEC | MFD_ALLOW_SEALING, copy = memfd_create("aenv-agent", flags | MFD_EXECUTABLE);
    if (copy < 0) copy = check(memfd_create("aenv-agent", flags), "memfd_create");
    while (check(sendfile(copy, source, NULL, 1 << 20), "copy the agent")) {}
    check(fcntl(copy, F_ADD_SEALS, F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE), "seal the agent");
    close(source);
    return copy;
}

// Takes the ids of the guest's root, and keeps the host's capabilities. The kernel then charges the
// sandbox's inotify instances and the like to that user, and overlayfs can write to mapped disks.
static void become_owner(void) {
    uid_t owner = strtoul(required("owner"), NULL, 10);
    check(prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP), "keep capabilities");
    check(setgroups(0, NULL), "setgroups");
    check(setresgid(owner, owner, owner), "setresgid");
    check(setresuid(owner, owner, owner), "setresuid");
}

static void raise_open_files(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_max > MAX_OPEN_FILES) limit.rlim_max = MAX_OPEN_FILES;
    limit.rlim_cur = limit.rlim_max;
    check(setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
}

static pid_t clone_into_namespaces(void) {
    struct { uint64_t flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls, set_tid, set_tid_size, cgroup; } request = {
        .flags = CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP,
        .exit_signal = SIGCHLD,
    };
    const char *cgroup = option("cgroup2", 0);
    if (cgroup) {
        request.flags |= 1ULL << 33;  // CLONE_INTO_CGROUP
        request.cgroup = check(open(cgroup, O_RDONLY | O_DIRECTORY | O_CLOEXEC), "open %s", cgroup);
    }
    return check(syscall(SYS_clone3, &request, sizeof request), "make namespaces");
}

static _Noreturn void run_guest(int parent, int agent, int filter) {
    int listener = open_listener();
    char go;
    if (read(parent, &go, 1) != 1) _exit(1);
    enter_root();
    confine(filter);
    // The error pipe stays open until the agent runs, but not in it.
    int errors = fcntl(2, F_DUPFD_CLOEXEC, LISTENER + 1), null = check(open("/dev/null", O_RDWR | O_CLOEXEC), "open /dev/null");
    for (int fd = 0; fd <= 2; fd++) dup2(null, fd);
    dup2(listener, LISTENER);
    syscall(SYS_execveat, agent, "", (char *[]){"aenv-agent", NULL}, (char *[]){NULL}, AT_EMPTY_PATH);
    dup2(errors, 2);
    check(-1, "run the agent");
    _exit(1);
}

int main(int argc, char **argv) {
    (void)argc;
    arguments = argv + 1;
    umask(0);
    check(dup3(0, LISTENER, O_CLOEXEC), "reserve the listener's descriptor");
    // A thread that moves itself skips the lock that costs any other move an RCU grace period.
    for (int nth = 0; option("join", nth); nth++) write_file(option("join", nth), "0");
    raise_open_files();
    int filter = check(open(required("filter"), O_RDONLY | O_CLOEXEC), "open the seccomp filter");
    become_owner();
    int agent = load_agent();

    check(unshare(CLONE_NEWNS), "make a mount namespace");
    check(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), "make mounts private");
    const char *stage = required("stage");
    check(mount("tmpfs", stage, "tmpfs", 0, "mode=0700"), "mount %s", stage);
    check(chdir(stage), "enter %s", stage);

    int link[2];
    check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, link), "socketpair");
    pid_t guest = clone_into_namespaces();
    close(link[guest ? 1 : 0]);
    if (!guest) run_guest(link[1], agent, filter);

    write_file(text("/proc/%d/uid_map", guest), required("id_map"));
    write_file(text("/proc/%d/gid_map", guest), required("id_map"));
    mount_disks(check(open(text("/proc/%d/ns/user", guest), O_RDONLY | O_CLOEXEC), "open the user namespace"));
    check(send(link[0], "", 1, MSG_NOSIGNAL), "start the guest");
    // The link closes at exec or at exit. In the second case stderr says why.
    char nothing;
    read(link[0], &nothing, 1);
    printf("%d\n", guest);
    return 0;
}
