// Reads saved areas into this process's own memory, from where its descendants inherit them.
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "aenv-areas.h"

enum { POPULATE_WRITE = 23, COLLAPSE = 25, MAX_THREADS = 8, PIECE = 4 * AENV_HUGE_PAGE, MAX_SLOW = 3 };

struct aenv_table aenv_loaded;
char **aenv_places;

// The part of an area that one thread reads at a time.
struct piece { uint64_t area, first_run, after_runs, start, end; };

static struct aenv_table missing;  // only its runs: those that are to be read
static struct piece *pieces;
static size_t piece_count, next_piece;
static _Atomic int slow_huge_pages;
static int *files;
static int64_t huge_page_ns;

void aenv_fail(const char *action) {
    dprintf(2, "Error (criu/aenv-load.c:0): Can't %s: %s\n", action, strerror(errno));
    _exit(1);
}

void *aenv_grow(void *list, size_t count, size_t item_size) {
    if (count & (count - 1)) return list;
    if (!(list = realloc(list, (count ? 2 * count : 1) * item_size))) aenv_fail("allocate");
    return list;
}

static void read_exactly(int file, char *place, uint64_t size, uint64_t offset) {
    for (ssize_t got; size; place += got, offset += got, size -= got) {
        errno = ENODATA;
        if ((got = pread(file, place, size, offset)) <= 0) aenv_fail("read pages data");
    }
}

bool aenv_read_table(const char *path, struct aenv_table *table) {
    int file = open(path, O_RDONLY);
    if (file < 0 && errno == ENOENT) return false;
    struct aenv_counts *count = &table->count;
    read_exactly(file, (char *)count, sizeof *count, 0);
    size_t size = count->files * sizeof *table->files + count->areas * sizeof *table->areas + count->runs * sizeof *table->runs;
    if (!(table->files = malloc(size + 1))) aenv_fail("allocate");
    read_exactly(file, (char *)table->files, size, sizeof *count);
    table->areas = (void *)(table->files + count->files);
    table->runs = (void *)(table->areas + count->areas);
    close(file);
    return true;
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

// A huge page is quicker to fill, to inherit and to free. MADV_HUGEPAGE would leave a flag on the guest's
// mapping for good. Only what is saved in full is made huge, so a copy has no more pages than its original.
// Huge pages are given up if they come slowly: the kernel must then compact its memory, or a hypervisor supply it.
static void allocate(char *start, char *end) {
    uintptr_t first = ((uintptr_t)start + AENV_HUGE_PAGE - 1) & -AENV_HUGE_PAGE;
    for (char *page = (char *)first; huge_page_ns && slow_huge_pages < MAX_SLOW && page + AENV_HUGE_PAGE <= end; page += AENV_HUGE_PAGE) {
        int64_t began = now_ns();
        *(volatile char *)page = 0;  // the kernel collapses no empty range
        slow_huge_pages += madvise(page, AENV_HUGE_PAGE, COLLAPSE) || now_ns() - began > huge_page_ns;
    }
    madvise(start, end - start, POPULATE_WRITE);  // spares a fault for each page
}

static void load_piece(const struct piece *piece) {
    const struct aenv_area *area = aenv_loaded.areas + piece->area;
    const struct aenv_run *run = missing.runs + piece->first_run, *last = missing.runs + piece->after_runs;
    uintptr_t shift = (uintptr_t)aenv_places[piece->area] - area->start;
    while (run < last && run->address < piece->end) {
        const struct aenv_run *after = run + 1;
        while (after < last && after->address < piece->end && after->address == after[-1].address + after[-1].size) after++;
        allocate((char *)(shift + aenv_greater(run->address, piece->start)),
                 (char *)(shift + aenv_lesser(after[-1].address + after[-1].size, piece->end)));
        for (; run < after; run++) {
            uint64_t start = aenv_greater(run->address, piece->start), end = aenv_lesser(run->address + run->size, piece->end);
            read_exactly(files[run->file], (char *)(shift + start), end - start, run->offset + start - run->address);
        }
    }
}

static void *load_pieces(void *unused) {
    for (size_t at; (at = __atomic_fetch_add(&next_piece, 1, __ATOMIC_RELAXED)) < piece_count;) load_piece(pieces + at);
    return unused;
}

// For the area whose runs are the last of the missing ones.
static void list_pieces(uint64_t number, uint64_t first_run) {
    for (uint64_t at = first_run, listed = 0; at < missing.count.runs; at++) {
        const struct aenv_run *run = missing.runs + at;
        for (uint64_t start = aenv_greater(listed, run->address & -(uint64_t)PIECE); start < run->address + run->size; start = listed) {
            pieces = aenv_grow(pieces, piece_count, sizeof *pieces);
            pieces[piece_count++] = (struct piece){number, at, missing.count.runs, start, listed = start + PIECE};
        }
    }
}

// Each area is a mapping of its own, as in the guest, and lies alike within a huge page, so that moving it splits none.
static void place_areas(const struct aenv_table *earlier) {
    char **earlier_places = aenv_places;
    uint64_t size = 0;
    for (uint64_t at = 0; at < aenv_loaded.count.areas; at++)
        size += aenv_loaded.areas[at].end - aenv_loaded.areas[at].start + 2 * AENV_HUGE_PAGE;
    char *place = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (place == MAP_FAILED || !(aenv_places = calloc(aenv_loaded.count.areas, sizeof *aenv_places))) aenv_fail("reserve memory");
    for (uint64_t at = 0; at < aenv_loaded.count.areas; at++) {
        const struct aenv_area *area = aenv_loaded.areas + at;
        place += AENV_HUGE_PAGE - ((uintptr_t)place - area->start) % AENV_HUGE_PAGE;
        aenv_places[at] = mmap(place, area->end - area->start, PROT_READ | PROT_WRITE, area->flags | MAP_FIXED, -1, 0);
        if (aenv_places[at] == MAP_FAILED) aenv_fail("map an area");
        uint64_t first_run = missing.count.runs;
        aenv_reuse(earlier, earlier_places, area, place, &missing);
        list_pieces(at, first_run);
        place += area->end - area->start;
    }
    // Area by area, since an allocation may have taken the place of one that has moved.
    for (uint64_t at = 0; at < earlier->count.areas; at++)
        if (earlier_places[at]) munmap(earlier_places[at], earlier->areas[at].end - earlier->areas[at].start);
}

void aenv_load(const char *folder, int patience_ms) {
    char path[4096];
    struct aenv_table earlier = aenv_loaded;
    missing.count.runs = piece_count = next_piece = slow_huge_pages = 0;
    snprintf(path, sizeof path, "%s/" AENV_TABLE, folder);
    if (!aenv_read_table(path, &aenv_loaded) || !aenv_loaded.count.areas) return;
    huge_page_ns = sysconf(_SC_PAGESIZE) == 4096 ? patience_ms * 1000000LL : 0;
    if (!(files = calloc(aenv_loaded.count.files, sizeof *files))) aenv_fail("allocate");
    for (uint64_t at = 0; at < aenv_loaded.count.files; at++) {
        snprintf(path, sizeof path, "%s/%s", folder, aenv_loaded.files[at].name);
        if ((files[at] = open(path, O_RDONLY)) < 0) aenv_fail("open pages data");
    }
    place_areas(&earlier);
    uint64_t size = 0;
    for (uint64_t at = 0; at < missing.count.runs; at++) size += missing.runs[at].size;

    cpu_set_t cores;
    pthread_t helpers[MAX_THREADS];
    uint64_t threads = aenv_lesser(sched_getaffinity(0, sizeof cores, &cores) ? MAX_THREADS : CPU_COUNT(&cores), MAX_THREADS), started = 0;
    while (started + 1 < aenv_lesser(threads, size / PIECE) && !pthread_create(helpers + started, NULL, load_pieces, NULL)) started++;
    load_pieces(NULL);
    while (started) pthread_join(helpers[--started], NULL);
    for (uint64_t at = 0; at < aenv_loaded.count.files; at++) close(files[at]);
    free(earlier.files);
}
