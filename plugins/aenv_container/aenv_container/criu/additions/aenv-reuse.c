// Lets the holder of a later save keep the pages that it has inherited from the holder of an earlier one.
// So it reads only what has changed, and the copies of both saves share the rest.
#include <string.h>
#include <sys/mman.h>

#include "aenv-areas.h"

static void add_run(struct aenv_table *table, struct aenv_run run) {
    table->runs = aenv_grow(table->runs, table->count.runs, sizeof *table->runs);
    table->runs[table->count.runs++] = run;
}

static const struct aenv_area *same_mapping(const struct aenv_table *earlier, const struct aenv_area *area) {
    for (const struct aenv_area *each = earlier->areas; each < earlier->areas + earlier->count.areas; each++)
        if (each->pid == area->pid && each->start == area->start && each->flags == area->flags) return each;
    return NULL;
}

// Walks a list of runs, in the order of addresses.
struct cursor { const struct aenv_run *run, *end; };

// The run that holds the address, if any. Lowers `until` to where that answer changes.
static const struct aenv_run *run_at(struct cursor *cursor, uint64_t address, uint64_t *until) {
    while (cursor->run < cursor->end && cursor->run->address + cursor->run->size <= address) cursor->run++;
    if (cursor->run == cursor->end) return NULL;
    bool is_inside = cursor->run->address <= address;
    *until = aenv_lesser(*until, cursor->run->address + (is_inside ? cursor->run->size : 0));
    return is_inside ? cursor->run : NULL;
}

void aenv_reuse(const struct aenv_table *earlier, char **earlier_places, const struct aenv_area *area, char *place,
                struct aenv_table *missing) {
    struct cursor wanted = {aenv_loaded.runs + area->first_run, aenv_loaded.runs + area->first_run + area->runs}, present = {0};
    const struct aenv_area *old = same_mapping(earlier, area);
    if (old) {
        char *source = earlier_places[old - earlier->areas];
        if (mremap(source, old->end - old->start, area->end - area->start, MREMAP_FIXED | MREMAP_MAYMOVE, place) == MAP_FAILED)
            aenv_fail("move an area");
        earlier_places[old - earlier->areas] = NULL;
        present = (struct cursor){earlier->runs + old->first_run, earlier->runs + old->first_run + old->runs};
    }
    for (uint64_t at = area->start, until; at < area->end; at = until) {
        until = area->end;
        const struct aenv_run *new_run = run_at(&wanted, at, &until), *old_run = run_at(&present, at, &until);
        // No two files have the same name.
        bool is_same = new_run && old_run && new_run->offset - new_run->address == old_run->offset - old_run->address &&
                       !strcmp(aenv_loaded.files[new_run->file].name, earlier->files[old_run->file].name);
        if (new_run && !is_same) add_run(missing, (struct aenv_run){at, until - at, new_run->file, new_run->offset + at - new_run->address});
        if (!new_run && old_run && madvise(place + (at - area->start), until - at, MADV_DONTNEED)) aenv_fail("drop pages");
    }
}
