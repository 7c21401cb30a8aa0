// The warden. It starts the jailer in the network namespace on stdin, and prints its own pid and
// Firecracker's once the API listens. It then stays, detached, and writes Firecracker's exit status
// and the console's tail to the file that the argument `journal` names.
#include "vm.h"

#include <linux/if_tun.h>
#include <net/if.h>
#include <sys/inotify.h>
#include <sys/un.h>

enum { TAIL = 8192, STILL_RUNS = -1, BATCH_US = 20000, POLL_US = 100 };

static struct { int32_t status; char text[TAIL]; } vm_log = {STILL_RUNS, ""};
static size_t length;

// The argument is `name:path`.
static void bind_file(const char *value, bool writable, uid_t owner) {
    char *path = strdup(value), *name = strsep(&path, ":");
    struct stat file;
    must(stat(path, &file), "find %s", path);
    if (S_ISBLK(file.st_mode)) {
        must(mknod(name, S_IFBLK | (writable ? 0600 : 0400), file.st_rdev) | chown(name, owner, owner), "make %s", name);
        return;
    }
    // Only root can enter the folders of these files.
    if (writable) must(chown(path, owner, owner) | chmod(path, 0600), "hand over %s", path);
    else if (!(file.st_mode & S_IROTH)) must(chmod(path, (file.st_mode & 0777) | 0444), "share %s", path);
    must(mknod(name, S_IFREG, 0) | mount(path, name, NULL, MS_BIND, NULL), "bind %s", path);
    if (!writable) must(mount(NULL, name, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL), "protect %s", path);
}

// The jail is a small tmpfs in the jailer's own mount namespace, so it goes when Firecracker does.
static _Noreturn void run_jailer(char **command, int console, int news, uid_t owner) {
    must(dup2(console, 1) | dup2(console, 2) | dup2(open("/dev/null", O_RDONLY), 0), "redirect the console");
    must(mount(NULL, "/", NULL, MS_SLAVE | MS_REC, NULL), "detach from the host's mounts");
    must(mount("jail", required("jail"), "tmpfs", MS_NOSUID, "mode=0700,size=64m,nr_inodes=256"), "make the jail");
    must(chdir(required("jail")), "enter the jail");
    for (char *rest = strdup(required("root")), *name; (name = strsep(&rest, "/"));)
        must(mkdir(name, 0700) | chdir(name), "make the jail's root");
    for (int nth = 0; argument("read", nth); nth++) bind_file(argument("read", nth), false, owner);
    for (int nth = 0; argument("write", nth); nth++) bind_file(argument("write", nth), true, owner);
    // The host may have no inotify instance or watch left. Any output makes the warden poll instead.
    if (inotify_add_watch(news, ".", IN_CREATE) < 0) write(2, "\n", 1);
    umask(077);
    must(execv(command[0], command), "run %s", command[0]);
    _exit(1);
}

static int open_tap(void) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    strncpy(request.ifr_name, required("tap"), IFNAMSIZ - 1);
    int tap = must(open("/dev/net/tun", O_RDWR | O_CLOEXEC), "open /dev/net/tun");
    must(ioctl(tap, TUNSETIFF, &request), "open the tap");
    return tap;
}

// Returns false at the console's end.
static bool read_console(int console) {
    char chunk[TAIL];
    ssize_t count = read(console, chunk, sizeof chunk);
    if (count <= 0) return false;
    size_t kept = length + count > TAIL ? TAIL - (size_t)count : length;
    memmove(vm_log.text, vm_log.text + length - kept, kept);
    memcpy(vm_log.text + kept, chunk, count);
    length = kept + count;
    return true;
}

static bool api_listens(pid_t vmm) {
    struct sockaddr_un address = {AF_UNIX, ""};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/%d/root/%s", vmm, required("socket"));
    int fd = socket(AF_UNIX, SOCK_STREAM, 0), result = connect(fd, (struct sockaddr *)&address, sizeof address);
    close(fd);
    return !result;
}

// Returns once the API's socket has appeared in the jail, or the console has output or has ended.
static void await_socket(int news, int console) {
    char events[4096] __attribute__((aligned(__alignof__(struct inotify_event))));
    struct pollfd waits[] = {{console, POLLIN, 0}, {news, POLLIN, 0}};
    while (poll(waits, 2, -1) > 0 && !waits[0].revents) {
        ssize_t size = read(news, events, sizeof events);
        if (size <= 0) return;
        for (char *at = events; at < events + size;) {
            const struct inotify_event *event = (const void *)at;
            if (!event->len || !strcmp(event->name, required("socket"))) return;  // no name: the watch is lost
            at += sizeof *event + event->len;
        }
    }
}

// The socket appears a moment before it listens.
static bool await_api(pid_t vmm, int news, int console) {
    await_socket(news, console);
    for (long pause = POLL_US; !api_listens(vmm); pause += pause / 16) {
        struct timespec wait = {pause / 1000000, pause % 1000000 * 1000};
        if (ppoll(&(struct pollfd){console, POLLIN, 0}, 1, &wait, NULL) > 0 && !read_console(console)) return false;
    }
    return true;
}

_Noreturn void warden_main(char **command) {
    for (int nth = 0; argument("join", nth); nth++) must(write_file(argument("join", nth), "0"), "join %s", argument("join", nth));
    if (fork_into(argument("cgroup2", 0), 0)) _exit(0);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_DFL);
    must(chdir("/") | setns(0, CLONE_NEWNET), "enter the network namespace");
    int log_file = must(open(required("journal"), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), "make the journal");
    uid_t owner = atol(required("uid"));
    int console[2];
    must(pipe2(console, O_CLOEXEC), "make a pipe");
    int news = inotify_init1(IN_CLOEXEC);  // of the files that appear in the jail
    pid_t vmm = fork_into(NULL, CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWIPC);
    if (!vmm) run_jailer(command, console[1], news, owner);
    close(console[1]);

    int tap = open_tap();
    configure_link(required("tap"));
    must(ioctl(tap, TUNSETOWNER, (long)owner) | ioctl(tap, TUNSETPERSIST, 1L), "hand over the tap");
    close(tap);
    if (await_api(vmm, news, console[0])) dprintf(1, "%d %d\n", getpid(), vmm);
    else write(2, vm_log.text, length);
    dup2(0, 1);
    dup2(0, 2);
    close(news);  // only now, since this waits for a grace period of the kernel's

    do {
        pwrite(log_file, &vm_log, sizeof vm_log.status + length, 0);
        usleep(length ? BATCH_US : 0);  // the console comes a byte at a time
    } while (read_console(console[0]));
    waitpid(vmm, &vm_log.status, 0);
    pwrite(log_file, &vm_log, sizeof vm_log.status + length, 0);
    ioctl(open_tap(), TUNSETPERSIST, 0L);
    _exit(0);
}
