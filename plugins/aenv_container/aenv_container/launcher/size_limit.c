// Keeps a copy within its memory limit. The kernel counts the pages that a copy shares with others
// against the holders' cgroup, so it would let the copy have those on top of its limit. Lowering the
// kernel's limit is no cure: a write to a shared page would then kill a copy that has not grown.
// So this thread adds the two kinds up, and kills as the kernel would once they pass the limit.
#include "launcher.h"

#include <libgen.h>
#include <poll.h>
#include <signal.h>
#include <sys/xattr.h>

// kills.py reads this count from the cgroup.
#define KILLS "trusted.aenv.limit_kills"
#define PRESENT (1ULL << 63)
#define OF_FILE (1ULL << 61)
#define FRAME ((1ULL << 55) - 1)
// No guest fills memory much faster than this many bytes in a microsecond.
enum { FASTEST = 4000, SHORTEST_US = 5000, LONGEST_US = 1000000, BATCH = 4096, EXIT_MS = 10000 };

// The most that the copy can still share. It only ever falls.
static _Atomic int64_t most_shared = -1;

static int64_t bound(void) {
    if (most_shared < 0) most_shared = option("shared_bytes", 0) ? atoll(required("shared_bytes")) : 0;
    return most_shared;
}

static FILE *open_pids(void) {
    char path[PATH_MAX] = "";
    strcpy(strrchr(cgroup_path(path, "memory.stat", "memory.stat"), '/'), "/cgroup.procs");
    return fopen(path, "r");
}

// Gives the pids in turn, and then 0, and closes the file then.
static pid_t next_pid(FILE *pids) {
    pid_t pid;
    if (pids && fscanf(pids, "%d", &pid) == 1 && pid) return pid;
    if (pids) fclose(pids);
    return 0;
}

static char *process_path(char path[64], pid_t pid, const char *name) {
    snprintf(path, 64, "/proc/%d/%s", pid, name);
    return path;
}

static char *read_process(char content[SMALL_FILE], pid_t pid, const char *name) {
    return read_small(content, process_path((char[64]){0}, pid, name));
}

struct resident { long long all, of_files; };

static struct resident resident_bytes(pid_t pid) {
    struct resident pages = {0};
    sscanf(read_process((char[SMALL_FILE]){0}, pid, "statm"), "%*d %lld %lld", &pages.all, &pages.of_files);
    return (struct resident){pages.all * getpagesize(), pages.of_files * getpagesize()};
}

static int64_t own_anonymous(const char *counts) { return field(counts, "rss") + field(counts, "anon"); }

static int64_t own_bytes(const char *counts) { return own_anonymous(counts) + field(counts, "shmem"); }

// Too high if the guest's processes share pages with each other. ../sharing.py estimates alike.
int64_t shared_estimate(const char *counts) {
    int64_t most = bound(), mapped = -own_anonymous(counts);
    if (!most) return 0;
    FILE *pids = open_pids();
    for (pid_t pid; (pid = next_pid(pids));) {
        struct resident bytes = resident_bytes(pid);
        mapped += bytes.all - bytes.of_files;
    }
    return mapped < 0 ? 0 : mapped < most ? mapped : most;
}

struct count {
    int cgroups;       // /proc/kpagecgroup
    uint64_t holders;  // the inode of their cgroup
    uint8_t *seen;     // a bit for each page frame
    size_t seen_size;
    int64_t pages;
};

static void count_frame(struct count *count, uint64_t frame) {
    if (frame / 8 >= count->seen_size) {
        size_t size = frame / 4 + 1;
        uint8_t *larger = realloc(count->seen, size);
        if (!larger) return;
        memset(larger + count->seen_size, 0, size - count->seen_size);
        count->seen = larger, count->seen_size = size;
    }
    count->pages += !(count->seen[frame / 8] >> frame % 8 & 1);
    count->seen[frame / 8] |= 1 << frame % 8;
}

static void count_mapping(struct count *count, int pagemap, uint64_t first, uint64_t end) {
    static uint64_t entries[BATCH], cgroups[BATCH];
    for (ssize_t got; first < end; first += got) {
        if ((got = pread(pagemap, entries, 8 * (end - first < BATCH ? end - first : BATCH), 8 * first) / 8) <= 0) return;
        for (ssize_t at = 0; at < got; at++) entries[at] = (entries[at] & (PRESENT | OF_FILE)) == PRESENT ? entries[at] & FRAME : 0;
        for (ssize_t at = 0, run; at < got; at += run) {
            for (run = 1; entries[at] && at + run < got && entries[at + run] == entries[at] + run;) run++;
            ssize_t known = entries[at] ? pread(count->cgroups, cgroups, 8 * run, 8 * entries[at]) / 8 : 0;
            for (ssize_t each = 0; each < known; each++)
                if (cgroups[each] == count->holders) count_frame(count, entries[at + each]);
        }
        throttle();
    }
}

static void count_process(struct count *count, pid_t pid) {
    FILE *mappings = fopen(process_path((char[64]){0}, pid, "smaps"), "r");
    int pagemap = open(process_path((char[64]){0}, pid, "pagemap"), O_RDONLY);
    char *line = NULL;
    unsigned long long start = 0, end = 0, from, to, kib;
    for (size_t size = 0; mappings && getline(&line, &size, mappings) > 0;) {
        if (sscanf(line, "%llx-%llx", &from, &to) == 2) start = from, end = to;
        else if (sscanf(line, "Anonymous: %llu", &kib) == 1 && kib) count_mapping(count, pagemap, start / getpagesize(), end / getpagesize());
    }
    free(line);
    close(pagemap);
    if (mappings) fclose(mappings);
}

// Never too high, and 0 if the kernel will not tell.
static int64_t count_shared(void) {
    struct count count = {open("/proc/kpagecgroup", O_RDONLY), strtoull(required("holders_inode"), NULL, 10), NULL, 0, 0};
    FILE *pids = open_pids();
    for (pid_t pid; (pid = next_pid(pids));) count_process(&count, pid);
    close(count.cgroups);
    free(count.seen);
    return count.pages * getpagesize();
}

struct choice {
    pid_t pid;
    int64_t mapped;  // the anonymous memory of all living processes; too high if they share pages
};

// The kernel's choice: the largest process, weighted by its `oom_score_adj`. Here it is never the agent.
static struct choice victim(int64_t limit) {
    struct choice choice = {0};
    int64_t most = INT64_MIN;
    FILE *pids = open_pids();
    for (pid_t pid; (pid = next_pid(pids));) {
        char content[SMALL_FILE], *numbers = strstr(read_process(content, pid, "status"), "\nNSpid:");
        struct resident bytes = resident_bytes(pid);
        choice.mapped += bytes.all - bytes.of_files;
        if (!numbers || !strncmp(strchr(numbers + 1, '\n') - 2, "\t1", 2)) continue;
        int64_t points = bytes.all + atoi(read_process(content, pid, "oom_score_adj")) * (limit / 1000);
        if (bytes.all && points > most) most = points, choice.pid = pid;
    }
    return choice;
}

// The process that took `own` past the limit may have ended since, and its pages count until they are
// freed. So nobody is killed if the count has fallen, or if the living cannot account for the excess.
static void kill_largest(int64_t limit, int64_t own) {
    static int64_t kills;
    char counts[SMALL_FILE];
    struct choice choice = victim(limit);
    read_cgroup(counts, "memory.stat", "memory.stat");
    if (own_bytes(counts) < own || choice.mapped + field(counts, "shmem") <= limit) return;
    int process = syscall(SYS_pidfd_open, choice.pid, 0);
    if (process < 0) return;
    kills++;  // counted first, since the server asks for the cause as soon as the process has gone
    setxattr(dirname(cgroup_path((char[PATH_MAX]){0}, "memory.stat", "memory.stat")), KILLS, &kills, sizeof kills, 0);
    syscall(SYS_pidfd_send_signal, process, SIGKILL, NULL, 0);
    poll(&(struct pollfd){process, POLLIN, 0}, 1, EXIT_MS);
    close(process);
}

void *keep_limit(void *unused) {
    while (bound()) {
        // The copy's own pages are read first. Shared ones only get fewer, so the sum is never too high.
        char counts[SMALL_FILE];
        int64_t limit = cgroup_number("memory.limit_in_bytes", "memory.max");
        read_cgroup(counts, "memory.stat", "memory.stat");
        int64_t unshared = limit - own_bytes(counts), room = unshared - bound();
        if (limit && room < 0) room = unshared - shared_estimate(counts);
        if (limit && room < 0) room = unshared - (most_shared = count_shared());
        // A save raises the limit meanwhile.
        if (limit && room < 0 && most_shared && limit == cgroup_number("memory.limit_in_bytes", "memory.max")) kill_largest(limit, own_bytes(counts));
        int64_t wait = room / FASTEST;
        usleep(wait < SHORTEST_US ? SHORTEST_US : wait > LONGEST_US ? LONGEST_US : wait);
        throttle();
    }
    return unused;
}
