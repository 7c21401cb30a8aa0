// What the host asks of the guest's init, one request a connection. All but CHANGE_MEMBER are safe
// to repeat. Saved guests hold this code, so the requests never change their meaning.
#include "vm.h"

#include <glob.h>
#include <linux/fs.h>
#include <linux/fsmap.h>
#include <linux/random.h>
#include <linux/vm_sockets.h>
#include <sys/statvfs.h>
#include <time.h>

enum operation { WAKE, THAW, FREEZE, FLUSH, FREEZE_AND_FLUSH, STATUS, SEAL, HOLD_DISK, WAKE_FROZEN, CHANGE_MEMBER, READ_LAYERS };
enum { FREEZE_MS = 2000, REQUEST_SECONDS = 5, CLOCK_SLACK_NS = 100000000 };
enum { MAX_NUMBERS = 1 << 16, EXTENTS_AT_ONCE = 256, SMALLEST_HOLE = 64 << 10, MAX_FIELDS = 4096 };
enum { MAX_VSOCK_WRITE = 30 << 10 };  // Firecracker before 1.14 can repeat bytes of a larger write

// For CHANGE_MEMBER, `number` is the size of the fields that follow. For a wake, it is the MTU.
struct request { uint32_t operation, number; int64_t wall_ns; char seed[32]; };
static struct { uint32_t error, count; uint64_t numbers[MAX_NUMBERS]; } reply;

static void add_to_reply(uint64_t number) { reply.numbers[reply.count++] = number; }

uint64_t read_number(const char *path, const char *label) {
    static char content[16 << 10];
    size_t length = 0;
    int fd = open(path, O_RDONLY);
    for (ssize_t count; (count = read(fd, content + length, sizeof content - 1 - length)) > 0;) length += count;
    close(fd);
    content[length] = 0;
    char *found = strstr(content, label);
    return found ? strtoull(found + strlen(label), NULL, 10) : 0;
}

static int64_t now_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static int set_clock(int64_t wall_ns) {
    return clock_settime(CLOCK_REALTIME, &(struct timespec){wall_ns / 1000000000, wall_ns % 1000000000});
}

static int reseed(const struct request *request) {
    struct { int bits, size; char seed[32]; } entropy = {256, 32, ""};
    memcpy(entropy.seed, request->seed, sizeof entropy.seed);
    int fd = open("/dev/urandom", O_RDONLY);
    int result = ioctl(fd, RNDADDENTROPY, &entropy) | ioctl(fd, RNDRESEEDCRNG);
    close(fd);
    return result;
}

static bool is_frozen(void) { return read_number(SANDBOX_CGROUP "/cgroup.events", "frozen "); }

// A process that waits in the kernel, as for a frozen FUSE server, is not waited for long.
static int freeze(void) {
    if (write_file(SANDBOX_CGROUP "/cgroup.freeze", "1") < 0) return -1;
    int64_t deadline = now_ns(CLOCK_MONOTONIC) + FREEZE_MS * 1000000LL;
    for (int pause = 50; !is_frozen() && now_ns(CLOCK_MONOTONIC) < deadline; pause += pause / 2)
        usleep(pause);
    return 0;
}

static bool should_hold;

// A disk that is held or free already, after a failure on another, counts as done.
static int64_t hold_one(const char *folder, const char *device_name) {
    (void)device_name;
    int fd = open(folder, O_RDONLY), result = ioctl(fd, should_hold ? FIFREEZE : FITHAW, 0);
    bool has_failed = result && errno != (should_hold ? EBUSY : EINVAL);
    close(fd);
    return has_failed;
}

static int hold_disk(bool held) {
    static bool may_be_held;
    if (!held && !may_be_held) return 0;
    should_hold = held;
    bool has_failed = sum_over_writable(hold_one);
    may_be_held = held || has_failed;
    if (held && has_failed) hold_disk(false);
    errno = EIO;
    return has_failed ? -1 : 0;
}

static int thaw(void) { return hold_disk(false) ? -1 : write_file(SANDBOX_CGROUP "/cgroup.freeze", "0"); }

// ext4 counts a write that its device refused as a warning, and bad metadata as an error.
static int64_t lost_writes_of(const char *folder, const char *device_name) {
    (void)folder;
    char warnings[64], errors[64];
    snprintf(warnings, sizeof warnings, "/sys/fs/ext4%s/warning_count", device_name);
    snprintf(errors, sizeof errors, "/sys/fs/ext4%s/errors_count", device_name);
    return read_number(warnings, "") + read_number(errors, "");
}

static uint64_t lost_writes(void) { return sum_over_writable(lost_writes_of); }

static int64_t flush_one(const char *folder, const char *device_name) {
    (void)device_name;
    int fd = open(folder, O_RDONLY), result = syncfs(fd);
    close(fd);
    return result != 0;
}

static int flush(void) {
    bool has_failed = sum_over_writable(flush_one), has_lost = lost_writes();
    errno = has_lost ? ENOSPC : EIO;
    return has_failed || has_lost ? -1 : 0;
}

static void reply_disk_use(void) {
    struct statvfs disk = {0};
    statvfs("/private", &disk);
    add_to_reply((disk.f_blocks - disk.f_bfree) * disk.f_frsize);
    add_to_reply(disk.f_blocks * disk.f_frsize);
}

// Firecracker's disks take no discards, so the host punches these holes itself.
static void reply_free_space(void) {
    struct fsmap_head *map = calloc(1, fsmap_sizeof(EXTENTS_AT_ONCE));
    map->fmh_count = EXTENTS_AT_ONCE;
    map->fmh_keys[1] = (struct fsmap){.fmr_device = UINT_MAX, .fmr_flags = UINT_MAX, .fmr_physical = ULLONG_MAX, .fmr_owner = ULLONG_MAX, .fmr_offset = ULLONG_MAX};
    int fd = open("/private", O_RDONLY);
    while (!ioctl(fd, FS_IOC_GETFSMAP, map) && map->fmh_entries) {
        struct fsmap *extent = map->fmh_recs, *last = extent + map->fmh_entries - 1;
        for (; extent <= last && reply.count < MAX_NUMBERS; extent++) {
            if (!(extent->fmr_flags & FMR_OF_SPECIAL_OWNER) || extent->fmr_owner != FMR_OWN_FREE || extent->fmr_length < SMALLEST_HOLE) continue;
            add_to_reply(extent->fmr_physical);
            add_to_reply(extent->fmr_length);
        }
        if (last->fmr_flags & FMR_OF_LAST) break;
        fsmap_advance(map);
    }
    close(fd);
    free(map);
}

// Ends the sandbox, whose overlay goes with it, and leaves the disk clean.
static int seal(pid_t *agent) {
    if (*agent && (kill(*agent, SIGKILL) || hold_disk(false) || waitpid(*agent, NULL, 0) < 0)) return -1;
    *agent = 0;
    if (flush() || mount(NULL, "/private", NULL, MS_REMOUNT | MS_RDONLY, NULL)) return -1;
    reply_free_space();
    return flush();
}

// The agent's program reads the rest of the request, and writes its answer before init's own reply.
static int read_layers(int host) {
    pid_t reader = fork();
    if (!reader) {
        dup2(host, 0);
        dup2(host, 1);
        char *first[] = {"aenv-agent", "changes", "/private/upper", "/template/upper"};
        glob_t arguments = {.gl_offs = sizeof first / sizeof *first};
        if (glob("/image[0-9]", GLOB_DOOFFS, NULL, &arguments)) _exit(ENOENT);
        execv("/agent", memcpy(arguments.gl_pathv, first, sizeof first));
        _exit(errno);
    }
    int status;
    if (reader < 0 || waitpid(reader, &status, 0) < 0) return -1;
    errno = WIFEXITED(status) ? WEXITSTATUS(status) : EINTR;
    return errno ? -1 : 0;
}

static uint64_t oom_kills(void) { return read_number("/proc/vmstat", "oom_kill "); }

static int carry_out(const struct request *request, int host, pid_t *agent) {
    static uint64_t oom_kills_at_wake;
    switch (request->operation) {
    case WAKE:  // after a boot or a restore, before anything else runs
    case WAKE_FROZEN:
        if (set_clock(request->wall_ns) || reseed(request)) return -1;
        set_mtu(GUEST_LINK, request->number);
        abort_outside_connections();
        oom_kills_at_wake = oom_kills();
        restart_peak();
        return request->operation == WAKE ? thaw() : 0;
    case THAW:
        if (request->wall_ns - now_ns(CLOCK_REALTIME) > CLOCK_SLACK_NS) set_clock(request->wall_ns);
        return thaw();
    case FREEZE: {
        if (freeze()) return -1;
        bool has_programs = read_number(SANDBOX_CGROUP "/pids.current", "") > 1;
        add_to_reply(has_programs);
        add_to_reply(has_programs && has_outside_connections());
        return 0;
    }
    case FLUSH:
        return flush();
    case FREEZE_AND_FLUSH:
        // A process that is still in the kernel may be in the middle of a long write.
        return freeze() || (!is_frozen() && hold_disk(true)) ? -1 : flush();
    case STATUS:
        add_to_reply(read_number("/proc/meminfo", "MemTotal:") << 10);
        add_to_reply(read_number("/proc/meminfo", "MemAvailable:") << 10);
        add_to_reply((read_number("/proc/vmstat", "balloon_inflate ") - read_number("/proc/vmstat", "balloon_deflate ")) * getpagesize());
        add_to_reply(lost_writes());
        add_to_reply((read_number("/proc/meminfo", "Active(file):") + read_number("/proc/meminfo", "Inactive(file):")) << 10);
        reply_disk_use();
        add_to_reply(oom_kills() - oom_kills_at_wake);
        add_to_reply(read_peak());
        return 0;
    case SEAL:
        return seal(agent);
    case HOLD_DISK:  // until THAW, so that the free blocks stay free
        if (flush() || hold_disk(true)) return -1;
        reply_free_space();
        return 0;
    case READ_LAYERS:
        return read_layers(host);
    case CHANGE_MEMBER: {
        static char fields[MAX_FIELDS + 1];
        errno = EMSGSIZE;
        if (request->number > MAX_FIELDS || recv(host, fields, request->number, MSG_WAITALL) != request->number) return -1;
        return change_member(*agent, fields, request->number);
    }
    }
    errno = ENOSYS;
    return -1;
}

static void answer(int listener, pid_t *agent) {
    struct sockaddr_vm peer;
    struct request request;
    int fd = accept(listener, (struct sockaddr *)&peer, &(socklen_t){sizeof peer});
    if (fd < 0) return;
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){REQUEST_SECONDS, 0}, sizeof(struct timeval));
    if (peer.svm_cid == VMADDR_CID_HOST && recv(fd, &request, sizeof request, MSG_WAITALL) == sizeof request) {
        reply.count = 0;
        reply.error = carry_out(&request, fd, agent) < 0 ? errno : 0;
        char *at = (char *)&reply, *end = at + 8 + 8 * reply.count;
        for (ssize_t count; at < end; at += count)
            if ((count = send(fd, at, end - at < MAX_VSOCK_WRITE ? end - at : MAX_VSOCK_WRITE, MSG_NOSIGNAL)) <= 0) break;
    }
    close(fd);
}

_Noreturn void serve_host(int listener, pid_t agent) {
    int ended = must(syscall(SYS_pidfd_open, agent, 0), "watch the agent");
    for (;;) {
        struct pollfd waits[] = {{listener, POLLIN, 0}, {agent ? ended : -1, POLLIN, 0}};
        poll(waits, 2, -1);
        if (waits[1].revents) {
            int status;
            waitpid(agent, &status, 0);
            if (WIFEXITED(status)) die("the agent exited with status %d", WEXITSTATUS(status));
            // The kernel's way of telling that a pid namespace called reboot.
            if (WTERMSIG(status) == SIGINT || WTERMSIG(status) == SIGHUP) die("the sandbox shut itself down");
            die("the agent was killed by signal %d", WTERMSIG(status));
        }
        if (waits[0].revents) answer(listener, &agent);
    }
}
