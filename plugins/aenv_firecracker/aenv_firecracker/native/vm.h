// One static program for both sides of a microVM. On the host it is the warden, which starts the
// jailer and stays with it. In the guest it is the kernel's init, which starts the agent.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { AGENT_PORT = 1, CONTROL_PORT = 2 };

// main.c. Arguments are `key=value`. `nth` counts the uses of a key, and gives NULL past the last.
const char *argument(const char *key, int nth);
const char *required(const char *key);
// Ends the program with a one-line message if the result is negative.
long must(long result, const char *format, ...) __attribute__((format(printf, 2, 3)));
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
int write_file(const char *path, const char *content);
// Like fork, into a cgroup v2 folder, if one is given, and new namespaces.
pid_t fork_into(const char *cgroup, uint64_t namespaces);

// links.c: both ends of the guest's link.
void bring_up(const char *name);
int set_mtu(const char *name, int mtu);
void configure_link(const char *name);
void add_default_route(void);
int add_group_address(const char *address, const char *network, const char *netmask);

// warden.c
_Noreturn void warden_main(char **command);

// boot.c
#define SANDBOX_CGROUP "/cgroup/sandbox"
#define GUEST_LINK "eth0"
extern const char *private_device;
int listen_on(unsigned port);
_Noreturn void init_main(void);

// control.c. `read_number` gives the number after `label` in a small file, or 0.
uint64_t read_number(const char *path, const char *label);
_Noreturn void serve_host(int listener, pid_t agent);

// member.c. The network and its mask are 0 in a VM that is in no group.
extern uint32_t group_network, group_mask;
int change_member(pid_t agent, char *fields, size_t size);

// drives.c. `mount_drive` returns the folder, or NULL. `sum_over_writable` visits the private disk and
// each writable volume's. A device's name starts with a slash.
#define WRITABLE_OPTIONS "nobarrier,noinit_itable,noauto_da_alloc,no_prefetch_block_bitmaps"
const char *mount_drive(size_t from_end, bool read_only);
int64_t sum_over_writable(int64_t visit(const char *folder, const char *device_name));

// volume_*.c: see volume.h.
_Noreturn void serve_volume(int link, int tree);
_Noreturn void relay_volume(int device, int link);

// connections.c
void abort_outside_connections(void);
bool has_outside_connections(void);

// peak.c
void restart_peak(void);
uint64_t read_peak(void);
