// What the sizer says: the host's own texts, with the numbers of the sandbox's cgroup.
#include "launcher.h"

enum { TICKS_PER_SECOND = 100 };

struct memory { int64_t total, free, shared; char counts[SMALL_FILE]; };

static void read_memory(struct memory *memory) {
    memory->total = cgroup_number("memory.limit_in_bytes", "memory.max");
    memory->shared = shared_estimate(read_cgroup(memory->counts, "memory.stat", "memory.stat"));
    memory->free = memory->total - memory->shared - cgroup_number("memory.usage_in_bytes", "memory.current");
}

// How far the boot clock of that process is ahead of the sizer's.
static double clock_offset(pid_t pid) {
    char path[64], content[SMALL_FILE];
    double offsets[2] = {0};
    for (int own = 0; own < 2; own++) {
        long long seconds, nanoseconds;
        snprintf(path, sizeof path, "/proc/%d/timens_offsets", own ? getpid() : pid);
        if (sscanf(read_small(content, path), "%*s %*d %*d %*s %lld %lld", &seconds, &nanoseconds) == 2)
            offsets[own] = seconds + nanoseconds / 1e9;
    }
    return offsets[0] - offsets[1];
}

static double seconds_on(clockid_t clock) { return now_ns(clock) / 1e9; }

void describe_system(struct sysinfo *info, pid_t asker) {
    struct memory memory;
    read_memory(&memory);
    sysinfo(info);
    info->uptime = seconds_on(CLOCK_BOOTTIME) + clock_offset(asker) + 1;  // the kernel rounds up too
    info->totalram = memory.total;
    info->freeram = memory.free > 0 ? memory.free : 0;
    info->sharedram = field(memory.counts, "shmem");
    info->bufferram = info->totalswap = info->freeswap = info->totalhigh = info->freehigh = 0;
    info->procs = cgroup_number("pids.current", "pids.current");
    info->mem_unit = 1;
}

static bool starts(const char *line, const char *prefix) { return !strncmp(line, prefix, strlen(prefix)); }

// Gives the file's lines in turn, and then NULL, and closes the file then.
static char *next_line(FILE *file) {
    static char *line;
    static size_t size;
    if (file && getline(&line, &size, file) > 0) return line;
    if (file) fclose(file);
    return NULL;
}

// Each line of /proc/meminfo that adds up some lines of memory.stat, of either cgroup version.
static const char *const SUMS[][3] = {
    {"MemAvailable:", "active_file", "inactive_file"},
    {"Cached:", "cache", "file"},
    {"Active:", "active_anon", "active_file"},
    {"Inactive:", "inactive_anon", "inactive_file"},
    {"Active(anon):", "active_anon"},
    {"Inactive(anon):", "inactive_anon"},
    {"Active(file):", "active_file"},
    {"Inactive(file):", "inactive_file"},
    {"Unevictable:", "unevictable"},
    {"Dirty:", "dirty", "file_dirty"},
    {"Writeback:", "writeback", "file_writeback"},
    {"AnonPages:", "rss", "anon"},
    {"AnonHugePages:", "rss_huge", "anon_thp"},
    {"Mapped:", "mapped_file", "file_mapped"},
    {"Shmem:", "shmem"},
    {"Slab:", "slab"},
    {"SReclaimable:", "slab_reclaimable"},
    {"SUnreclaim:", "slab_unreclaimable"},
    {"KernelStack:", "kernel_stack"},
    {"PageTables:", "pagetables"},
    {"Committed_AS:", "active_anon", "inactive_anon"},
};

static const char *const WITH_SHARED[] = {"Active:", "Active(anon):", "AnonPages:", "Committed_AS:"};

void write_meminfo(FILE *out, pid_t asker) {
    (void)asker;
    struct memory memory;
    read_memory(&memory);
    FILE *host = fopen("/proc/meminfo", "r");
    for (char *line; (line = next_line(host));) {
        int64_t bytes = 0;
        if (starts(line, "MemTotal:") || starts(line, "CommitLimit:")) bytes = memory.total;
        if (starts(line, "MemFree:") || starts(line, "MemAvailable:")) bytes = memory.free;
        for (size_t i = 0; i < sizeof SUMS / sizeof *SUMS; i++)
            for (int part = 1; part < 3 && SUMS[i][part] && starts(line, SUMS[i][0]); part++)
                bytes += field(memory.counts, SUMS[i][part]);
        for (size_t i = 0; i < sizeof WITH_SHARED / sizeof *WITH_SHARED; i++)
            if (starts(line, WITH_SHARED[i])) bytes += memory.shared;
        if (bytes < 0) bytes = 0;
        if (bytes > memory.total) bytes = memory.total;  // the counts lag a little
        int name_size = strcspn(line, ":") + 1;
        if (starts(line, "Hugepagesize:") || starts(line, "VmallocTotal:")) fputs(line, out);
        else fprintf(out, "%-16.*s%8lld%s\n", name_size, line, (long long)bytes >> 10, strstr(line, " kB") ? " kB" : "");
    }
}

// Cores keep the host's numbers, which are those that sched_getaffinity and getcpu give.
static char *read_cores(char content[SMALL_FILE]) { return read_cgroup(content, "cpuset.effective_cpus", "cpuset.cpus.effective"); }

// How many cores of a list like "0-3,8" have a number below `limit`.
static int count_below(char *list, long limit) {
    int count = 0;
    for (; *list >= '0'; list++) {
        long first = strtol(list, &list, 10), last = *list == '-' ? strtol(list + 1, &list, 10) : first;
        if (first < limit) count += (last < limit ? last + 1 : limit) - first;
        if (*list != ',') break;
    }
    return count;
}

static bool has_core(char *list, long core) { return count_below(list, core + 1) > count_below(list, core); }

void write_cores(FILE *out, pid_t asker) {
    (void)asker;
    fputs(read_cores((char[SMALL_FILE]){0}), out);
}

// Shows the sandbox's cores as one socket, with one thread on each core.
void write_cpuinfo(FILE *out, pid_t asker) {
    (void)asker;
    char *cores = read_cores((char[SMALL_FILE]){0});
    long core = -1;
    FILE *host = fopen("/proc/cpuinfo", "r");
    for (char *line; (line = next_line(host));) {
        sscanf(line, "processor : %ld", &core);
        if (core >= 0 && !has_core(cores, core)) continue;
        int value = -1;
        if (starts(line, "physical id")) value = 0;
        if (starts(line, "core id")) value = count_below(cores, core);
        if (starts(line, "siblings") || starts(line, "cpu cores")) value = count_below(cores, LONG_MAX);
        if (value < 0) fputs(line, out);
        else fprintf(out, "%.*s: %d\n", (int)strcspn(line, ":"), line, value);
    }
}

// The sandbox's CPU time is spread evenly over its cores, which were idle for the rest of its uptime.
void write_stat(FILE *out, pid_t asker) {
    char *cores = read_cores((char[SMALL_FILE]){0}), *times = read_cgroup((char[SMALL_FILE]){0}, "cpuacct.stat", "cpu.stat");
    long long count = count_below(cores, LONG_MAX), tick = 1000000 / TICKS_PER_SECOND;
    long long user = field(times, "user") + field(times, "user_usec") / tick;
    long long system = field(times, "system") + field(times, "system_usec") / tick;
    double uptime = seconds_on(CLOCK_BOOTTIME) + clock_offset(asker);
    long long idle = uptime * TICKS_PER_SECOND * count - user - system;
    if (idle < 0) idle = 0;
    FILE *host = fopen("/proc/stat", "r");
    for (char *line; (line = next_line(host));) {
        if (starts(line, "cpu ")) fprintf(out, "cpu  %lld 0 %lld %lld 0 0 0 0 0 0\n", user, system, idle);
        else if (starts(line, "btime ")) fprintf(out, "btime %lld\n", (long long)(seconds_on(CLOCK_REALTIME) - uptime));
        else if (!starts(line, "cpu")) fputs(line, out);
        else if (has_core(cores, atol(line + 3)))
            fprintf(out, "cpu%ld %lld 0 %lld %lld 0 0 0 0 0 0\n", atol(line + 3), user / count, system / count, idle / count);
    }
}
