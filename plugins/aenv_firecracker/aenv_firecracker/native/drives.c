// The drives of volumes, which are the VM's last ones. Init mounts each at /readonly/vdX or /writable/vdX.
#include "vm.h"

#include <glob.h>
#include <linux/fs.h>

enum { SIZE_WAIT_US = 500, SIZE_WAITS = 40000 };

// The kernel learns of the drive's new file from an interrupt, which may be yet to be handled.
static int await_size(const char *device) {
    uint64_t size = 0;
    int fd = open(device, O_RDONLY);
    if (fd < 0) return -1;
    for (int waits = 0; !ioctl(fd, BLKGETSIZE64, &size) && !size && waits < SIZE_WAITS; waits++) usleep(SIZE_WAIT_US);
    close(fd);
    errno = ENXIO;
    return size ? 0 : -1;
}

const char *mount_drive(size_t from_end, bool read_only) {
    static char folder[32];
    glob_t found = {0};
    errno = ENXIO;
    if (glob("/dev/vd?", 0, NULL, &found) || from_end >= found.gl_pathc) return NULL;
    const char *device = found.gl_pathv[found.gl_pathc - 1 - from_end], *parent = read_only ? "/readonly" : "/writable";
    snprintf(folder, sizeof folder, "%s%s", parent, strrchr(device, '/'));
    mkdir(parent, 0755);
    if (await_size(device) || mkdir(folder, 0755)) return NULL;
    if (!mount(device, folder, "ext4", MS_NOATIME | (read_only ? MS_RDONLY : 0), read_only ? NULL : WRITABLE_OPTIONS)) return folder;
    int error = errno;
    rmdir(folder);
    errno = error;
    return NULL;
}

int64_t sum_over_writable(int64_t visit(const char *folder, const char *device_name)) {
    glob_t found = {0};
    int64_t sum = visit("/private", strrchr(private_device, '/'));
    glob("/writable/*", 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) sum += visit(found.gl_pathv[i], strrchr(found.gl_pathv[i], '/'));
    globfree(&found);
    return sum;
}
