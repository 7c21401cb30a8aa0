// Becomes a sandbox: makes its namespaces, mounts its disks, and runs the agent as its PID 1.
// Python cannot do this part, since a process with threads cannot enter a user namespace.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { TREE_CLONE = 1 };

// Arguments are `key=value`. `nth` counts the uses of a key, and gives NULL past the last.
const char *option(const char *key, int nth);
const char *required(const char *key);

// Ends the program with a one-line message if the result is negative.
long check(long result, const char *format, ...) __attribute__((format(printf, 2, 3)));
void write_file(const char *path, const char *text);
void copy_bytes(int source, int destination, size_t size);
void copy_program(int source, const char *path, mode_t mode);
char *text(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Like fork, into the sandbox's cgroup and these new namespaces.
pid_t clone_into(uint64_t namespaces);

// disks.c: joins the disks at ./root, in the launcher's own mount namespace.
void mount_disks(int user_namespace);
int map_ids(int tree, int user_namespace);
void attach(int tree, const char *target);

// criu.c: runs CRIU, to dump if there is no user namespace and else to restore.
_Noreturn void start_criu(int user_namespace);

// tmpfs.c: what this program does when it is called as tar.
int tar_main(char **words);

// guest.c: runs in the new namespaces.
int open_listener(void);
void enter_root(void);
void confine(int filter_fd);
