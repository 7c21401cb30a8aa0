// What a member of a group needs: its address, its host name, and its mounts.
#include "vm.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>

enum { TREE_CLONE = 1, MOVE_FROM_FD = 4, FOLLOW_TARGET = 0x10, ATTR_READ_ONLY = 1, ATTR_NO_DEVICES = 4 };
enum { VOLUME_PORT = 49982, ACCEPT_SECONDS = 120 };

in_addr_t group_network, group_mask;
static char *fields_end, *fields;

// The request's fields are `key=value`, each with a final NUL.
static const char *field(const char *key) {
    size_t length = strlen(key);
    for (char *each = fields; each < fields_end; each += strlen(each) + 1)
        if (!strncmp(each, key, length) && each[length] == '=') return each + length + 1;
    return NULL;
}

static int join(void) {
    group_network = inet_addr(field("network"));
    group_mask = inet_addr(field("netmask"));
    if (add_group_address(field("address"), field("network"), field("netmask"))) return -1;
    return sethostname(field("hostname"), strlen(field("hostname")));
}

// A detached mount of the volume, or of its `subpath`, out of which no path leads.
static int open_volume(void) {
    char path[PATH_MAX];
    const char *disk = field("drive") ? mount_drive(atoi(field("drive")), field("read_only")) : "/private";
    if (!disk) return -1;
    snprintf(path, sizeof path, "%s/volumes", disk);
    mkdir(path, 0755);
    snprintf(path, sizeof path, "%s/volumes/%s", disk, field("volume"));
    mkdir(path, 0755);
    struct { uint64_t flags, mode, resolve; } how = {O_PATH, 0, 4};  // RESOLVE_NO_SYMLINKS
    snprintf(path, sizeof path, "%s/volumes/%s%s%s", disk, field("volume"), *field("subpath") ? "/" : "", field("subpath"));
    int source = syscall(SYS_openat2, AT_FDCWD, path, &how, sizeof how);
    int tree = source < 0 ? -1 : syscall(SYS_open_tree, source, "", TREE_CLONE | AT_EMPTY_PATH);
    struct { uint64_t set, clear, propagation, user_namespace; } change = {ATTR_NO_DEVICES | (field("read_only") ? ATTR_READ_ONLY : 0), 0, 0, 0};
    return tree < 0 || syscall(SYS_mount_setattr, tree, "", AT_EMPTY_PATH, &change, sizeof change) ? -1 : tree;
}

static int enter_sandbox(pid_t agent) { return setns(syscall(SYS_pidfd_open, agent, 0), CLONE_NEWNS); }

static int make_mount_point(const char *path, mode_t kind) {
    char *part = strdup(path);
    for (char *slash = part; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(part, 0755);
    }
    return (S_ISDIR(kind) ? mkdir(path, 0755) : mknod(path, S_IFREG | 0644, 0)) && errno != EEXIST ? -1 : 0;
}

static struct sockaddr_in holder_address(void) {
    return (struct sockaddr_in){AF_INET, htons(VOLUME_PORT), {inet_addr(field("holder"))}, {0}};
}

// Processes that carry a volume freeze with the sandbox, which cannot see them.
static bool is_carrier(void) { return !fork_into(SANDBOX_CGROUP, 0); }

// Serves the first connection, which the host has a member make at once.
static int share_volume(void) {
    struct sockaddr_in address = holder_address();
    int tree = open_volume(), listener = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    setsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ACCEPT_SECONDS, 0}, sizeof(struct timeval));
    if (tree < 0 || bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1)) return -1;
    if (!is_carrier()) return 0;
    int link = accept(listener, NULL, NULL);
    close(listener);
    setsockopt(link, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 0}, sizeof(struct timeval));
    setsockopt(link, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    serve_volume(link, tree);
}

static int mount_remote(pid_t agent, const char *path) {
    struct sockaddr_in address = holder_address();
    int link = socket(AF_INET, SOCK_STREAM, 0), device = open("/dev/fuse", O_RDWR), mounted[2];
    mode_t kind;
    setsockopt(link, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (device < 0 || pipe(mounted) || connect(link, (struct sockaddr *)&address, sizeof address)) return -1;
    if (recv(link, &kind, sizeof kind, MSG_WAITALL) != sizeof kind) return -1;
    if (is_carrier()) {
        close(mounted[1]);
        read(mounted[0], &(char){0}, 1);  // the device is of no use before the mount
        relay_volume(device, link);
    }
    char options[128];
    snprintf(options, sizeof options, "fd=%d,rootmode=%o,user_id=0,group_id=0,allow_other,default_permissions", device, kind & S_IFMT);
    if (enter_sandbox(agent) || make_mount_point(path, kind)) return -1;
    return mount("aenv-volume", path, "fuse", MS_NODEV | (field("read_only") ? MS_RDONLY : 0), options);
}

static int change_mounts(pid_t agent) {
    const char *path = field("path");
    if (!path) return share_volume();
    if (field("holder")) return mount_remote(agent, path);
    if (field("volume")) {
        struct stat status;
        int tree = open_volume();
        if (tree < 0 || fstat(tree, &status) || enter_sandbox(agent) || make_mount_point(path, status.st_mode)) return -1;
        return syscall(SYS_move_mount, tree, "", AT_FDCWD, path, MOVE_FROM_FD | FOLLOW_TARGET);
    }
    if (enter_sandbox(agent)) return -1;
    if (!field("tmpfs")) return umount2(path, MNT_DETACH) ? -1 : rmdir(path);
    int flags = MS_NOSUID | MS_NODEV | (field("read_only") ? MS_RDONLY : 0) | (strcmp(path, "/dev/shm") ? 0 : MS_REMOUNT);
    return make_mount_point(path, S_IFDIR) ? -1 : mount("tmpfs", path, "tmpfs", flags, field("tmpfs"));
}

int change_member(pid_t agent, char *request, size_t size) {
    fields = request;
    fields_end = request + size;
    if (field("address")) return join();
    int status;
    pid_t child = fork();
    if (!child) {
        syscall(SYS_close_range, 3, ~0U, 0);
        _exit(change_mounts(agent) ? errno : 0);
    }
    if (child < 0 || waitpid(child, &status, 0) < 0) return -1;
    errno = WIFEXITED(status) ? WEXITSTATUS(status) : EIO;
    return errno ? -1 : 0;
}
