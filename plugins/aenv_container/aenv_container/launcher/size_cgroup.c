// Reads the files of the sandbox's cgroup, for the sizer.
#include "launcher.h"

char *read_small(char content[SMALL_FILE], const char *path) {
    int fd = open(path, O_RDONLY);
    ssize_t size = read(fd, content, SMALL_FILE - 1);
    close(fd);
    content[size < 0 ? 0 : size] = 0;
    return content;
}

char *cgroup_path(char path[PATH_MAX], const char *v1_name, const char *v2_name) {
    bool is_v2 = required("view")[0] == ':';
    for (int nth = 0; option("view", nth); nth++) {
        const char *view = option("view", nth), *colon = strchr(view, ':');
        if (is_v2 || (!strncmp(view, v1_name, colon - view) && v1_name[colon - view] == '.'))
            snprintf(path, PATH_MAX, "%s/%s", colon + 1, is_v2 ? v2_name : v1_name);
    }
    return path;
}

char *read_cgroup(char content[SMALL_FILE], const char *v1_name, const char *v2_name) {
    return read_small(content, cgroup_path((char[PATH_MAX]){0}, v1_name, v2_name));
}

int64_t cgroup_number(const char *v1_name, const char *v2_name) {
    return atoll(read_cgroup((char[SMALL_FILE]){0}, v1_name, v2_name));
}

int64_t field(const char *content, const char *name) {
    for (const char *at = content; (at = strstr(at, name)); at++)
        if ((at == content || at[-1] == '\n') && at[strlen(name)] == ' ') return atoll(at + strlen(name));
    return 0;
}
