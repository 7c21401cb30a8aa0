// The launcher becomes a sandbox: makes its namespaces, mounts its disks, and runs the agent as its PID 1.
// Python cannot do this part, since a process with threads cannot enter a user namespace.
// It works in the *stage*, a tmpfs in a mount namespace of its own. sizer.c describes the *sizer*.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { TREE_CLONE = 1 };

// Arguments are `key=value`. `nth` counts the uses of a key, and gives NULL past the last.
const char *option(const char *key, int nth);
const char *required(const char *key);
void add_option(char *argument);
// The inherited descriptor that the option names. No program that we run gets it.
int given_descriptor(const char *key);

// Ends the program with a one-line message if the result is negative.
long check(long result, const char *format, ...) __attribute__((format(printf, 2, 3)));
void write_file(const char *path, const char *text);
void copy_bytes(int source, int destination, size_t size);
void copy_program(int source, const char *path, mode_t mode);
char *text(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Like fork, into these new namespaces, and the v2 cgroup that the option names if it is given.
pid_t clone_into(const char *cgroup_option, uint64_t namespaces);

// disks.c: joins the disks at ./root, in the launcher's own mount namespace.
void mount_private(int user_namespace);
void mount_overlay(int user_namespace);
void as_guest(void mount_them(int), int user_namespace);
int map_ids(int tree, int user_namespace);
void attach(int tree, const char *target);

// member.c: `stage_volumes` mounts each `volume` at ./volumes/N, for CRIU. `change_guest` does one
// thing to the running guest whose pidfd is stdin. `open_volume` leaves its disk mounted at `holder`.
int open_volume(const char *description, const char *holder, int user_namespace);
void attach_at(int tree, const char *path);
void stage_volumes(int user_namespace);
int change_guest(void);

// blank.c: gives a guest that runs on an empty root its disks.
_Noreturn void wait_for_disks(pid_t guest, int user_namespace);

// criu.c: runs CRIU, to dump if there is no user namespace and else to restore.
_Noreturn void start_criu(int user_namespace);
_Noreturn void start_holder(void);

// tmpfs.c: what this program does when it is called as tar.
int tar_main(char **words);

// guest.c: runs in the new namespaces.
int open_listener(void);
void become_root(void);
void make_real_folder(const char *folder);
void make_root_of_here(void);
void enter_root(void);
void confine(int filter_fd);

// sizer.c: starts the sizer in the host's namespaces, and then puts its files in the stage at ./size,
// along with this filter and socket, whose names CRIU's sysinfo patch uses too.
#define SYSINFO_FILTER "sysinfo.bpf"
static const struct sockaddr_un SYSINFO_SOCKET = {AF_UNIX, "sysinfo.sock"};
void start_sizer(void);
void stage_sizer(void);
void throttle(void);
int64_t now_ns(clockid_t clock);

// size_files.c and size_call.c: the sizer's two threads, and the guest's side of sysinfo.
_Noreturn void serve_size_files(int device);
void *serve_sysinfo(void *socket);
void divert_sysinfo(void);

// size_cgroup.c: reads a file of the sandbox's cgroup, by its names in the two versions. Gives an empty
// text for a file that cannot be read, as when the sandbox has just ended.
enum { SMALL_FILE = 8192 };
char *read_small(char content[SMALL_FILE], const char *path);
char *cgroup_path(char path[PATH_MAX], const char *v1_name, const char *v2_name);
char *read_cgroup(char content[SMALL_FILE], const char *v1_name, const char *v2_name);
int64_t cgroup_number(const char *v1_name, const char *v2_name);
// The number after that name at the start of a line, or 0.
int64_t field(const char *content, const char *name);

// size_limit.c: the sizer's third thread, in a sandbox that shares pages with other copies.
// `counts` is the cgroup's memory.stat.
void *keep_limit(void *unused);
int64_t shared_estimate(const char *counts);

// size_texts.c: `asker` is the host's pid of the guest process that asks.
void describe_system(struct sysinfo *info, pid_t asker);
void write_meminfo(FILE *out, pid_t asker);
void write_cpuinfo(FILE *out, pid_t asker);
void write_stat(FILE *out, pid_t asker);
void write_cores(FILE *out, pid_t asker);
