// Drafts have names, since overlayfs has O_TMPFILE only from Linux 6.10, and a save copies every
// deleted file that is open.
#include "drafts.h"

#include <signal.h>

static char draft[PATH_MAX + 32];

const char *draft_path(void) { return draft; }

void remove_draft(void) {
    if (!*draft) return;
    unlink(draft);
    if (!strncmp(draft, DRAFT_FOLDER "/", sizeof DRAFT_FOLDER)) rmdir(DRAFT_FOLDER);
    *draft = 0;
}

static void cancel(int number) {
    remove_draft();
    signal(number, SIG_DFL);
    raise(number);
}

// The agent and the host end a helper with SIGTERM, which must not leave a file half written.
void ignore_cancellation(void) { signal(SIGTERM, SIG_IGN); }

// A draft stays if its helper got SIGKILL, or if the disk was saved without the memory.
void remove_stale_drafts(void) {
    DIR *folder = opendir(DRAFT_FOLDER);
    if (!folder) return;
    for (struct dirent *entry; (entry = readdir(folder));) {
        pid_t helper = atoi(entry->d_name);
        if (helper > 0 && (helper == getpid() || (kill(helper, 0) && errno == ESRCH)))
            unlinkat(dirfd(folder), entry->d_name, 0);
    }
    closedir(folder);
    rmdir(DRAFT_FOLDER);
}

// In a folder of the agent's, so that programs which watch or list the file's folder do not see it.
int open_draft(void) {
    remove_stale_drafts();
    snprintf(draft, sizeof draft, DRAFT_FOLDER "/%d", getpid());
    signal(SIGTERM, cancel);
    int fd = -1;
    for (int tries = 0; fd < 0 && tries < 100; tries++) {  // another helper may remove the folder
        if (mkdir(DRAFT_FOLDER, 0700) && errno != EEXIST) break;
        fd = open(draft, O_RDWR | O_CREAT | O_EXCL, 0644);
    }
    return fd;
}

// A name on the same file system as `path`, for a draft that is renamed to it.
const char *draft_beside(const char *path) {
    const char *slash = strrchr(path, '/');
    int length = slash ? slash + 1 - path : 0;
    snprintf(draft, sizeof draft, "%.*s.aenv-upload-%d", length, path, getpid());
    signal(SIGTERM, cancel);
    return draft;
}
