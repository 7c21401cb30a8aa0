// Prints the pid of the sandbox's PID 1 once the agent runs, then exits and leaves it detached.
#include "launcher.h"

#include <signal.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/wait.h>

enum { LISTENER = 3, MAX_OPEN_FILES = 1 << 20, SET_MEMORY_MERGE = 67 };

static char **arguments;

const char *option(const char *key, int nth) {
    size_t length = strlen(key);
    for (char **argument = arguments; *argument; argument++)
        if (!strncmp(*argument, key, length) && (*argument)[length] == '=' && nth-- == 0)
            return *argument + length + 1;
    return NULL;
}

void add_option(char *argument) {
    size_t count = 0;
    while (arguments[count]) count++;
    char **more = calloc(count + 2, sizeof *more);
    check(more ? 0 : -1, "allocate");
    arguments = memcpy(more, arguments, count * sizeof *more);
    arguments[count] = argument;
}

const char *required(const char *key) {
    errno = EINVAL;
    check(option(key, 0) ? 0 : -1, "missing argument %s", key);
    return option(key, 0);
}

int given_descriptor(const char *key) {
    int descriptor = atoi(required(key));
    check(fcntl(descriptor, F_SETFD, FD_CLOEXEC), "use the descriptor %s", key);
    return descriptor;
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

void copy_bytes(int source, int destination, size_t size) {
    for (long count = 1; size && count; size -= count) count = check(sendfile(destination, source, NULL, size), "copy a file");
}

void copy_program(int source, const char *path, mode_t mode) {
    int copy = check(open(path, O_WRONLY | O_CREAT | O_EXCL, mode), "make %s", path);
    copy_bytes(source, copy, 1 << 30);
    close(copy);
}

// A nameless copy: the guest cannot reach the host's file, and a memory snapshot holds its own
// agent. It is no memfd, because CRIU cannot restore a process that runs from one.
static int copy_agent(int source) {
    const char *path = "/dev/aenv-agent";
    copy_program(source, path, 0500);
    int copy = check(open(path, O_RDONLY | O_CLOEXEC), "open %s", path);
    check(unlink(path), "unlink %s", path);
    return copy;
}

static void raise_open_files(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_max > MAX_OPEN_FILES) limit.rlim_max = MAX_OPEN_FILES;
    limit.rlim_cur = limit.rlim_max;
    check(setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
}

static int map_user_namespace(pid_t pid) {
    write_file(text("/proc/%d/uid_map", pid), required("id_map"));
    write_file(text("/proc/%d/gid_map", pid), required("id_map"));
    return check(open(text("/proc/%d/ns/user", pid), O_RDONLY | O_CLOEXEC), "open the user namespace");
}

pid_t clone_into(const char *cgroup_option, uint64_t namespaces) {
    struct { uint64_t flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls, set_tid, set_tid_size, cgroup; } request = {
        .flags = namespaces,
        .exit_signal = SIGCHLD,
    };
    const char *cgroup = option(cgroup_option, 0);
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
    become_root();
    divert_sysinfo();
    enter_root();
    agent = copy_agent(agent);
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

// CRIU makes the namespaces itself, so this user namespace only maps the disks' ids.
static _Noreturn void restore(void) {
    pid_t holder = check(syscall(SYS_clone, CLONE_NEWUSER | SIGCHLD, 0, 0, 0, 0), "make a user namespace");
    if (!holder) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (;;) pause();
    }
    int user_namespace = map_user_namespace(holder);
    kill(holder, SIGKILL);
    as_guest(mount_private, user_namespace);
    as_guest(mount_overlay, user_namespace);
    stage_volumes(user_namespace);
    waitpid(holder, NULL, 0);
    start_criu(user_namespace);
}

int main(int argc, char **argv) {
    (void)argc;
    if (!strcmp(argv[0], "tar")) return tar_main(argv);
    arguments = argv + 1;
    umask(0);
    check(dup3(0, LISTENER, O_CLOEXEC), "reserve the listener's descriptor");
    bool is_guest = option("id_map", 0);  // and not a dump
    if (is_guest) start_sizer();
    // A thread that moves itself skips the lock that costs any other move an RCU grace period.
    for (int nth = 0; option("join", nth); nth++) write_file(option("join", nth), "0");
    raise_open_files();
    if (option("merge_memory", 0)) check(prctl(SET_MEMORY_MERGE, 1, 0, 0, 0), "let the kernel merge memory");
    if (option("start_holder", 0)) start_holder();

    check(unshare(CLONE_NEWNS), "make a mount namespace");
    check(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), "make mounts private");
    const char *stage = required("stage");
    check(mount("tmpfs", stage, "tmpfs", 0, "mode=0711"), "mount %s", stage);
    check(chdir(stage), "enter %s", stage);
    if (is_guest) stage_sizer();

    if (option("change_guest", 0)) return change_guest();
    if (option("criu", 0)) is_guest ? restore() : start_criu(-1);

    int filter = check(open(required("filter"), O_RDONLY | O_CLOEXEC), "open the seccomp filter");
    int agent = check(open(required("agent"), O_RDONLY | O_CLOEXEC), "open the agent");
    if (option("blank", 0)) check(fcntl(given_descriptor("blank"), F_SETFD, FD_CLOEXEC), "keep the server's socket from the agent");
    int link[2];
    check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, link), "socketpair");
    // The host's root must own the user namespace: without CAP_SYS_RESOURCE, as in many containers,
    // only the owner may read its processes' limits, and CRIU has to.
    pid_t guest = clone_into("cgroup2", CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP);
    close(link[guest ? 1 : 0]);
    if (!guest) run_guest(link[1], agent, filter);

    int user_namespace = map_user_namespace(guest);
    as_guest(mount_private, user_namespace);
    if (!option("blank", 0)) as_guest(mount_overlay, user_namespace);
    check(send(link[0], "", 1, MSG_NOSIGNAL), "start the guest");
    // The link closes at exec or at exit. In the second case stderr says why.
    char nothing;
    read(link[0], &nothing, 1);
    if (option("blank", 0) && !check(fork(), "fork")) wait_for_disks(guest, user_namespace);
    printf("%d\n", guest);
    return 0;
}
