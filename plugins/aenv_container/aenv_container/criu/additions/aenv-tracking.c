// Has the kernel note which pages a process writes between two saves. That needs Linux 6.7.
// A page counts as unwritten only while the kernel says so, so any failure here just makes the next save larger.
// A tracker works while it is open. Between saves, trackers wait in the queue of a socket that the server holds.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "types.h"
#include "common/scm.h"
#include "common/compiler.h"
#include "linux/userfaultfd.h"
#include "pagemap_scan.h"
#include "parasite.h"
#include <compel/infect-rpc.h>

#include "aenv-areas.h"

enum { ASYNC_PROTECTION = 1 << 15, WORTH_TRACKING = 1 << 20, MAX_TRACKERS = 64, REGIONS = 1024 };

struct kept { uint64_t pid; int tracker; };

bool aenv_is_worth_tracking(const struct aenv_area *areas, size_t count) {
    uint64_t size = 0;
    while (count--) size += areas[count].end - areas[count].start;
    return size >= WORTH_TRACKING;
}

// In this mode the kernel lets each write go on at once, and only takes the page's protection off.
static int enabled(int tracker) {
    struct uffdio_api api = {.api = UFFD_API, .features = ASYNC_PROTECTION};
    if (!ioctl(tracker, UFFDIO_API, &api)) return tracker;
    close(tracker);
    return -1;
}

int aenv_own_tracker(void) { return enabled(syscall(SYS_userfaultfd, AENV_TRACKER_FLAGS)); }

// A userfaultfd serves the process that made it, so CRIU's parasite has to.
int aenv_tracker_of(struct parasite_ctl *parasite) {
    static bool is_impossible;
    int own = is_impossible ? -1 : aenv_own_tracker();
    if ((is_impossible = own < 0)) return -1;
    close(own);
    if (compel_rpc_call(PARASITE_CMD_AENV_TRACKER, parasite)) return -1;
    int given = recv_fd(compel_rpc_sock(parasite));
    return compel_rpc_sync(PARASITE_CMD_AENV_TRACKER, parasite) ? -1 : enabled(given);
}

static bool transfer(struct kept *kept, bool is_sending) {
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct iovec content = {&kept->pid, sizeof kept->pid};
    struct msghdr message = {.msg_iov = &content, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    memcpy(CMSG_DATA(&control.header), &kept->tracker, sizeof(int));
    if (is_sending) return sendmsg(AENV_TRACKERS, &message, MSG_DONTWAIT) > 0;
    if (recvmsg(AENV_TRACKERS, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) <= 0 || !message.msg_controllen) return false;
    memcpy(&kept->tracker, CMSG_DATA(&control.header), sizeof(int));
    return true;
}

// The tracker that the last save or restore kept for that pid, or -1. Those that nobody takes end with CRIU.
int aenv_take_tracker(uint64_t pid) {
    static struct kept earlier[MAX_TRACKERS];
    static int count = -1;
    if (count < 0)
        for (count = 0; count < MAX_TRACKERS && transfer(earlier + count, false);) count++;
    for (int at = 0; at < count; at++)
        if (earlier[at].pid == pid) return earlier[at].tracker;
    return -1;
}

static int open_pagemap(int real_pid) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/pagemap", real_pid);
    return open(path, O_RDONLY | O_CLOEXEC);
}

size_t aenv_unwritten(int real_pid, const struct aenv_area *areas, size_t count, struct aenv_range **found) {
    static struct page_region regions[REGIONS];
    size_t total = 0;
    int pagemap = open_pagemap(real_pid);
    for (const struct aenv_area *area = areas; area < areas + count; area++) {
        struct pm_scan_arg scan = {
            .size = sizeof scan, .start = area->start, .end = area->end, .vec = (uintptr_t)regions, .vec_len = REGIONS,
            .category_mask = PAGE_IS_WPALLOWED | PAGE_IS_PRESENT | PAGE_IS_WRITTEN, .category_inverted = PAGE_IS_WRITTEN,
            .return_mask = PAGE_IS_PRESENT,
        };
        for (int got; scan.start < scan.end && (got = ioctl(pagemap, PAGEMAP_SCAN, &scan)) > 0; scan.start = regions[got - 1].end)
            for (int at = 0; at < got; at++) {
                *found = aenv_grow(*found, total, sizeof **found);
                (*found)[total++] = (struct aenv_range){regions[at].start, regions[at].end};
            }
    }
    close(pagemap);
    return total;
}

// Counts writes from now on, and closes the tracker. Returns false if the tracker's process has gone, or has run exec.
bool aenv_track(int tracker, int real_pid, const struct aenv_area *areas, size_t count) {
    static struct page_region regions[REGIONS];
    static int kept;
    bool works = false;
    int pagemap = open_pagemap(real_pid);
    for (const struct aenv_area *area = areas; area < areas + count && kept < MAX_TRACKERS; area++) {
        struct uffdio_register registration = {{area->start, area->end - area->start}, UFFDIO_REGISTER_MODE_WP};
        if (ioctl(tracker, UFFDIO_REGISTER, &registration)) continue;
        works = true;
        // Absent pages stay as they are, since their protection would take page tables. Without a list
        // to fill, the kernel would ignore the mask.
        struct pm_scan_arg scan = {
            .size = sizeof scan, .flags = PM_SCAN_WP_MATCHING, .start = area->start, .end = area->end,
            .vec = (uintptr_t)regions, .vec_len = REGIONS, .category_mask = PAGE_IS_PRESENT, .return_mask = PAGE_IS_PRESENT,
        };
        while (scan.start < scan.end && ioctl(pagemap, PAGEMAP_SCAN, &scan) >= 0) scan.start = scan.walk_end;
    }
    if (works) kept += transfer(&(struct kept){areas->pid, tracker}, true);
    close(pagemap);
    close(tracker);
    return works;
}
