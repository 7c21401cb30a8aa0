// An *area* is a private, anonymous mapping of a guest's process, such as a heap. Its pages bypass CRIU's
// images, so that copies can share them, and so that a save can refer to an earlier save for them.
// The *table* lists the areas, the files that hold their pages, and each *run* of pages in those files.
// ../areas.py reads the same table. Patch 16 has CRIU call the functions below.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define AENV_TABLE "aenv-areas.img"
#define AENV_IMAGES "/tmp/images"
#define AENV_TRACKERS 4  // the descriptor of the socket in which trackers are kept
#define AENV_HUGE_PAGE (2UL << 20)

struct aenv_counts { uint64_t files, areas, runs; };
// `used` is how many of the file's bytes the runs refer to. A file without a name must not be used.
struct aenv_file { char name[48]; uint64_t used; };
// The areas of a process lie together, and those and their runs are in the order of their addresses.
struct aenv_area { uint64_t pid, start, end, flags, first_run, runs; };
struct aenv_run { uint64_t address, size, file, offset; };

// In the image, the three lists follow the counts.
struct aenv_table {
    struct aenv_counts count;
    struct aenv_file *files;
    struct aenv_area *areas;
    struct aenv_run *runs;
};

struct page_xfer;
struct parasite_ctl;
struct pstree_item;
struct vm_area_list;
struct vma_area;

// aenv-load.c. `aenv_load` reads the folder's areas into this process, at `aenv_places`.
// They replace any that were loaded before, and keep those of their pages that are the same.
// It uses huge pages while each takes at most `patience_ms` to get.
extern struct aenv_table aenv_loaded;
extern char **aenv_places;
bool aenv_read_table(const char *path, struct aenv_table *table);
void aenv_load(const char *folder, int patience_ms);

// aenv-reuse.c. Moves the same mapping of the `earlier` table to `place`, if there is one, and clears
// its earlier place. Adds the runs of the area that are then still to be read to `missing`.
void aenv_reuse(const struct aenv_table *earlier, char **earlier_places, const struct aenv_area *area, char *place,
                struct aenv_table *missing);

// aenv-holder.c. The first thing that CRIU does.
void aenv_start(void);

// aenv-restore.c. These hand the loaded areas down to their processes.
void aenv_before_fork(struct pstree_item *child);
void aenv_after_fork(struct pstree_item *child);
void aenv_keep_from_helpers(struct pstree_item *self);
int aenv_claim_areas(struct pstree_item *self);
void *aenv_move_area(struct vma_area *vma, void **place);
void aenv_track_restored(void);

// aenv-dump.c. CRIU dumps a process's pages in two passes: the areas, and then the rest.
extern bool aenv_dumps_areas;
bool aenv_choose_areas(struct pstree_item *item, struct vm_area_list *vmas, struct parasite_ctl *parasite);
int aenv_open_xfer(struct page_xfer *xfer);
bool aenv_is_saved(uint64_t address);
int aenv_write_table(void);

// aenv-tracking.c. A *tracker* is a userfaultfd, with which the kernel notes the pages that a process writes.
struct aenv_range { uint64_t start, end; };
bool aenv_is_worth_tracking(const struct aenv_area *areas, size_t count);
int aenv_own_tracker(void);
int aenv_tracker_of(struct parasite_ctl *parasite);
int aenv_take_tracker(uint64_t pid);
size_t aenv_unwritten(int real_pid, const struct aenv_area *areas, size_t count, struct aenv_range **found);
bool aenv_track(int tracker, int real_pid, const struct aenv_area *areas, size_t count);

static inline uint64_t aenv_lesser(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t aenv_greater(uint64_t a, uint64_t b) { return a > b ? a : b; }
// Ends the process, with a line for CRIU's log, which is not open yet.
_Noreturn void aenv_fail(const char *action);
// Makes room for one more item at the end of a list.
void *aenv_grow(void *list, size_t count, size_t item_size);
