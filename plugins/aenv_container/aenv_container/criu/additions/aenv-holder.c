// A *holder* is a CRIU that loads a save's areas once, and then forks a worker for each restore of that save.
// The restored processes descend from it, so they share its pages until they write to them.
// The other side of this protocol is `fork_holder` in ../../launcher/criu.c.
// The server can also have it fork the holder of a later save, by sending that one's folder and socket.
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "aenv-areas.h"

// The descriptors of a request. Then come the `tasks` files of v1 cgroups, and last any v2 cgroup.
enum { REPLY, WORKER_SOCKET, LOG, TRACKERS, MOUNTS, CGROUPS, MAX_DESCRIPTORS = 32 };
enum { SOCKET = 3 };
// A holder waits longer for huge pages, since they speed up each of its restores.
enum { HOLDER_PATIENCE_MS = 20, WORKER_PATIENCE_MS = 2 };

struct request { int descriptors[MAX_DESCRIPTORS], count; char text[4096]; bool has_cgroup2, is_for_holder; };

static bool receive(struct request *request) {
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof request->descriptors)]; } control;
    struct iovec content = {memset(request->text, 0, sizeof request->text), sizeof request->text - 1};
    struct msghdr message = {.msg_iov = &content, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    if (recvmsg(SOCKET, &message, 0) <= 0 || !message.msg_controllen || message.msg_flags & MSG_CTRUNC) return false;
    request->has_cgroup2 = *request->text == 1;
    request->is_for_holder = *request->text == '/';
    request->count = (control.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
    memcpy(request->descriptors, CMSG_DATA(&control.header), request->count * sizeof(int));
    return true;
}

static long fork_into_cgroup(const struct request *request) {
    struct { uint64_t flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls, set_tid, set_tid_size, cgroup; } arguments = {
        .flags = request->has_cgroup2 ? 1ULL << 33 : 0,  // CLONE_INTO_CGROUP
        .exit_signal = SIGCHLD,
        .cgroup = request->has_cgroup2 ? request->descriptors[request->count - 1] : 0,
    };
    return syscall(__NR_clone3, &arguments, sizeof arguments);
}

// Leaves this process as the launcher leaves a worker that it starts itself. Without a reply, the launcher does so.
static void become_worker(const struct request *request) {
    const int *given = request->descriptors;
    for (int at = CGROUPS; at < request->count - request->has_cgroup2; at++)
        if (write(given[at], "0", 1) != 1) _exit(1);
    pid_t pid = getpid();
    if (setns(given[MOUNTS], CLONE_NEWNS) || unshare(CLONE_NEWCGROUP) || setsid() < 0 || dup2(given[LOG], 1) < 0 ||
        dup2(given[LOG], 2) < 0 || dup2(given[WORKER_SOCKET], SOCKET) < 0 || dup2(given[TRACKERS], AENV_TRACKERS) < 0 ||
        write(given[REPLY], &pid, sizeof pid) < 0)
        _exit(1);
    signal(SIGCHLD, SIG_DFL);
    prctl(PR_SET_NAME, "criu");
}

// Returns only in a worker. The holder ends once the server has closed its socket.
static void hold(const char *folder) {
    prctl(PR_SET_NAME, "aenv-holder");
    signal(SIGCHLD, SIG_IGN);
    aenv_load(folder, HOLDER_PATIENCE_MS);
    for (struct request request; receive(&request);) {
        bool is_child = !(request.is_for_holder ? fork() : fork_into_cgroup(&request));
        if (is_child && request.is_for_holder) dup2(request.descriptors[0], SOCKET);
        else if (is_child) become_worker(&request);
        while (request.count) close(request.descriptors[--request.count]);
        if (is_child && !request.is_for_holder) return;
        if (is_child) aenv_load(request.text, HOLDER_PATIENCE_MS);
    }
    _exit(0);
}

void aenv_start(void) {
    if (getenv("AENV_PROBE")) exit(puts("aenv") < 0);
    if (getenv("AENV_HOLD")) hold(getenv("AENV_HOLD"));
    else if (getenv("AENV_LOAD")) aenv_load(AENV_IMAGES, strcmp(getenv("AENV_LOAD"), "huge") ? 0 : WORKER_PATIENCE_MS);
    aenv_keep_from_helpers(NULL);
}
