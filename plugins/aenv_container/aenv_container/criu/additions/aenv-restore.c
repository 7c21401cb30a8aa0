// Hands loaded areas down CRIU's tree of forks, to the processes that own them.
// A fork copies the page tables of all that it inherits, so each child gets only its own areas and its descendants'.
#include <sys/mman.h>
#include <unistd.h>

#include "types.h"
#include "bitmap.h"
#include "fdstore.h"
#include "log.h"
#include "mem.h"
#include "pstree.h"
#include "rst_info.h"
#include "vma.h"

#include "aenv-areas.h"

// The number of the first area after that one which belongs to another process.
static size_t after_process(size_t first) {
    size_t at = first;
    while (at < aenv_loaded.count.areas && aenv_loaded.areas[at].pid == aenv_loaded.areas[first].pid) at++;
    return at;
}

// NULL stands for CRIU's own process, from which all descend.
static bool descends(struct pstree_item *item, struct pstree_item *ancestor) {
    while (item && item != ancestor) item = item->parent;
    return item == ancestor;
}

enum { UNMAP = -1 };

// Gives the advice for, or unmaps, the areas of that process and its descendants.
static void treat_family(struct pstree_item *head, int advice) {
    for (size_t first = 0, after; first < aenv_loaded.count.areas; first = after) {
        after = after_process(first);
        if (head && !descends(pstree_item_by_virt(aenv_loaded.areas[first].pid), head)) continue;
        const struct aenv_area *last = aenv_loaded.areas + after - 1;
        size_t size = aenv_places[after - 1] + (last->end - last->start) - aenv_places[first];
        advice == UNMAP ? munmap(aenv_places[first], size) : madvise(aenv_places[first], size, advice);
    }
}

void aenv_keep_from_helpers(struct pstree_item *self) { treat_family(self, MADV_DONTFORK); }
void aenv_before_fork(struct pstree_item *child) { treat_family(child, MADV_DOFORK); }
void aenv_after_fork(struct pstree_item *child) { treat_family(child, UNMAP); }

int aenv_claim_areas(struct pstree_item *self) {
    size_t first = 0;
    while (first < aenv_loaded.count.areas && aenv_loaded.areas[first].pid != vpid(self)) first++;
    size_t at = first, after = after_process(first);
    struct vma_area *vma;
    list_for_each_entry(vma, &rsti(self)->vmas.h, list) {
        if (at == after || vma->e->start != aenv_loaded.areas[at].start || vma->e->end != aenv_loaded.areas[at].end) continue;
        vma->aenv_area = aenv_loaded.areas + at++;
        vma->pvma = VMA_COW_ROOT;  // has CRIU premap it, and lets a child inherit it
        rsti(self)->vmas.rst_priv_size += AENV_HUGE_PAGE;
    }
    if (at != after) {
        pr_err("A saved area has no mapping\n");
        return -1;
    }
    int tracker = aenv_is_worth_tracking(aenv_loaded.areas + first, after - first) ? aenv_own_tracker() : -1;
    if (tracker >= 0) {
        rsti(self)->aenv_tracker = fdstore_add(tracker) + 1;
        close(tracker);
    }
    return 0;
}

// Moves the area to `place`, or just behind it. The restorer unmaps the gap.
void *aenv_move_area(struct vma_area *vma, void **place) {
    const struct aenv_area *area = vma->aenv_area;
    size_t size = area->end - area->start;
    *place += (area->start - (uintptr_t)*place) % AENV_HUGE_PAGE;
    void *moved = mremap(aenv_places[area - aenv_loaded.areas], size, size, MREMAP_FIXED | MREMAP_MAYMOVE, *place);
    if (moved == MAP_FAILED || madvise(moved, size, MADV_DOFORK) || mprotect(moved, size, vma->e->prot | PROT_WRITE)) {
        pr_perror("Unable to move a saved area");
        return MAP_FAILED;
    }
    // A child that inherits the area drops those of these pages that it lacks.
    const struct aenv_run *runs = aenv_loaded.runs + area->first_run;
    for (size_t at = 0; at < area->runs; at++)
        bitmap_set(vma->page_bitmap, (runs[at].address - area->start) / PAGE_SIZE, runs[at].size / PAGE_SIZE);
    return moved;
}

// All that the restore itself has written to an area, such as a thread's core number, the next restore writes again.
void aenv_track_restored(void) {
    for (size_t first = 0, after; first < aenv_loaded.count.areas; first = after) {
        after = after_process(first);
        struct pstree_item *item = pstree_item_by_virt(aenv_loaded.areas[first].pid);
        if (rsti(item)->aenv_tracker > 0)
            aenv_track(fdstore_get(rsti(item)->aenv_tracker - 1), item->pid->real, aenv_loaded.areas + first, after - first);
    }
}
