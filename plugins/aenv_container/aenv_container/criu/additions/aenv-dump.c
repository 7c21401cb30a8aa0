// Dumps areas: their changed pages into one new file, and the others as references to earlier saves' files.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "types.h"
#include "image.h"
#include "log.h"
#include "page-xfer.h"
#include "pstree.h"
#include "util.h"
#include "vma.h"

#include "aenv-areas.h"

// The table of the last save, if the trackers have run since then.
#define EARLIER_TABLE AENV_IMAGES "/aenv-earlier.img"
// One process must be able to map all areas, with gaps between them.
#define MAX_TOTAL (8ULL << 40)
enum { SMALLEST = 32 << 10, MAX_AREAS = 16384 };

bool aenv_dumps_areas;

static struct aenv_table table, earlier;
static int pages = -1;
static uint64_t total_size;

// Of the process that is being dumped. Each list is walked once, in the order of addresses.
static size_t first_area, filling_area;
static struct aenv_range *unwritten;
static size_t unwritten_count, unwritten_at;
static const struct aenv_run *asked_run, *copied_run, *earlier_end;

static struct aenv_file *new_file(void) { return table.files + table.count.files - 1; }

static void begin_table(void) {
    aenv_read_table(EARLIER_TABLE, &earlier);
    table.count.files = earlier.count.files + 1;
    table.files = calloc(table.count.files, sizeof *table.files);
    for (size_t at = 0; at < earlier.count.files; at++) strcpy(table.files[at].name, earlier.files[at].name);
    snprintf(new_file()->name, sizeof new_file()->name, "%s", getenv("AENV_PAGES"));
    aenv_take_tracker(0);  // empties the queue, before this save adds to it
}

// CRIU itself restores what a process may have inherited by a fork, since it lets the two share equal pages.
static bool is_inherited(struct pstree_item *item, const VmaEntry *vma) {
    for (size_t at = 0; at < first_area; at++) {
        if (table.areas[at].start != vma->start || table.areas[at].end != vma->end) continue;
        for (struct pstree_item *above = item->parent; above; above = above->parent)
            if (table.areas[at].pid == vpid(above)) return true;
    }
    return false;
}

static bool is_plain(const VmaEntry *vma) {
    return (vma->status & ~VMA_AREA_HEAP) == (VMA_AREA_REGULAR | VMA_ANON_PRIVATE) && vma->prot & PROT_READ &&
           (vma->flags & ~MAP_NORESERVE) == (MAP_PRIVATE | MAP_ANONYMOUS) && vma->end - vma->start >= SMALLEST;
}

static void find_earlier_runs(uint64_t pid) {
    asked_run = earlier_end = NULL;
    for (const struct aenv_area *area = earlier.areas; area < earlier.areas + earlier.count.areas; area++) {
        if (area->pid != pid) continue;
        if (!asked_run) asked_run = earlier.runs + area->first_run;
        earlier_end = earlier.runs + area->first_run + area->runs;
    }
    copied_run = asked_run;
}

// Writes count anew before the pages are read, so that none falls between the two.
static void restart_tracking(struct pstree_item *item, struct parasite_ctl *parasite) {
    const struct aenv_area *areas = table.areas + first_area;
    size_t count = table.count.areas - first_area;
    int real_pid = item->pid->real;
    unwritten_at = 0;
    unwritten_count = asked_run ? aenv_unwritten(real_pid, areas, count, &unwritten) : 0;
    if (aenv_is_worth_tracking(areas, count) && !aenv_track(aenv_take_tracker(vpid(item)), real_pid, areas, count))
        aenv_track(aenv_tracker_of(parasite), real_pid, areas, count);
}

// Marks the process's areas, and returns whether it has any.
bool aenv_choose_areas(struct pstree_item *item, struct vm_area_list *vmas, struct parasite_ctl *parasite) {
    if (!getenv("AENV_PAGES")) return false;
    if (!table.files) begin_table();
    first_area = filling_area = table.count.areas;
    struct vma_area *vma;
    list_for_each_entry(vma, &vmas->h, list) {
        uint64_t size = vma->e->end - vma->e->start;
        if (!is_plain(vma->e) || table.count.areas == MAX_AREAS || total_size + size > MAX_TOTAL || is_inherited(item, vma->e))
            continue;
        // As in patch 05.
        uint64_t flags = vma->e->flags | (size >= 1 << 30 ? MAP_NORESERVE : 0);
        table.areas = aenv_grow(table.areas, table.count.areas, sizeof *table.areas);
        table.areas[table.count.areas++] = (struct aenv_area){vpid(item), vma->e->start, vma->e->end, flags};
        total_size += size;
        vma->aenv_area = &table;
    }
    find_earlier_runs(vpid(item));
    restart_tracking(item, parasite);
    return table.count.areas > first_area;
}

// Whether an earlier save's file holds that page as it is now.
bool aenv_is_saved(uint64_t address) {
    while (unwritten_at < unwritten_count && unwritten[unwritten_at].end <= address) unwritten_at++;
    if (unwritten_at == unwritten_count || unwritten[unwritten_at].start > address) return false;
    while (asked_run < earlier_end && asked_run->address + asked_run->size <= address) asked_run++;
    return asked_run < earlier_end && asked_run->address <= address && *earlier.files[asked_run->file].name;
}

// Pages may lie in neighbouring areas, and a run must not.
static void add_pages(uint64_t address, uint64_t size, uint64_t file, uint64_t offset) {
    table.files[file].used += size;
    for (uint64_t part; size; address += part, offset += part, size -= part) {
        while (table.areas[filling_area].end <= address) filling_area++;
        struct aenv_area *area = table.areas + filling_area;
        part = min(size, area->end - address);
        struct aenv_run *last = area->runs ? table.runs + table.count.runs - 1 : NULL;
        if (last && last->file == file && last->address + last->size == address && last->offset + last->size == offset) {
            last->size += part;
            continue;
        }
        if (!area->runs++) area->first_run = table.count.runs;
        table.runs = aenv_grow(table.runs, table.count.runs, sizeof *table.runs);
        table.runs[table.count.runs++] = (struct aenv_run){address, part, file, offset};
    }
}

static int note_pages(struct page_xfer *xfer, struct iovec *range, u32 flags) {
    uint64_t address = (uintptr_t)range->iov_base, end = address + range->iov_len;
    if (flags & PE_PRESENT) {
        add_pages(address, range->iov_len, table.count.files - 1, new_file()->used);
        return 0;
    }
    for (uint64_t part; address < end; address += part) {
        while (copied_run->address + copied_run->size <= address) copied_run++;
        part = min(end, copied_run->address + copied_run->size) - address;
        add_pages(address, part, copied_run->file, copied_run->offset + address - copied_run->address);
    }
    return 0;
}

static int write_pages(struct page_xfer *xfer, int pipe, unsigned long size) {
    for (ssize_t moved; size; size -= moved)
        if ((moved = splice(pipe, NULL, pages, NULL, size, SPLICE_F_MOVE)) <= 0) {
            pr_perror("Unable to write pages");
            return -1;
        }
    return 0;
}

static void keep_open(struct page_xfer *xfer) {}

static int create_image(const char *name) {
    char path[128];
    snprintf(path, sizeof path, AENV_IMAGES "/%s", name);
    int image = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    if (image < 0) pr_perror("Unable to create %s", name);
    return image;
}

int aenv_open_xfer(struct page_xfer *xfer) {
    *xfer = (struct page_xfer){.write_pagemap = note_pages, .write_pages = write_pages, .close = keep_open};
    if (pages < 0) pages = create_image(new_file()->name);
    return pages;
}

static bool write_list(int image, const void *list, size_t size) { return write_all(image, list, size) == size; }

// Leaves out areas without pages and files without runs.
int aenv_write_table(void) {
    if (!table.count.runs) return 0;
    struct aenv_counts count = {.runs = table.count.runs};
    uint64_t numbers[table.count.files];
    for (size_t at = 0; at < table.count.areas; at++)
        if (table.areas[at].runs) table.areas[count.areas++] = table.areas[at];
    for (size_t at = 0; at < table.count.files; at++)
        if (table.files[at].used) table.files[numbers[at] = count.files++] = table.files[at];
    for (size_t at = 0; at < count.runs; at++) table.runs[at].file = numbers[table.runs[at].file];
    int image = create_image(AENV_TABLE);
    if (write_list(image, &count, sizeof count) && write_list(image, table.files, count.files * sizeof *table.files) &&
        write_list(image, table.areas, count.areas * sizeof *table.areas) && write_list(image, table.runs, count.runs * sizeof *table.runs))
        return close(image);
    pr_perror("Unable to write the table of areas");
    return -1;
}
