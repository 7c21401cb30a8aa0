// `jail FOLDER LISTENER_FD` runs FOLDER/kit/agent as PID 1 of namespaces of its own, as a user that
// owns nothing of the host. Its root is a small tmpfs, with FOLDER/kit read-only and FOLDER/reports.
#define _GNU_SOURCE
#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(call) do if ((call) < 0) { perror(#call); _exit(99); } while (0)
#define FIRST_ID "1040000000"

static void put(const char *path, const char *text) {
    int fd;
    MUST(fd = open(path, O_WRONLY | O_CREAT, 0644));
    MUST(write(fd, text, strlen(text)));
    close(fd);
}

static void attach(const char *source, const char *target, const char *type, long flags, const char *options) {
    MUST(mkdir(target, 0755));
    MUST(mount(source, target, type, flags | MS_NOSUID, options));
}

static void enter_root(void) {
    MUST(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
    MUST(mount("none", "root", "tmpfs", MS_NOSUID | MS_NODEV, "size=16m,nr_inodes=4096,uid=" FIRST_ID ",gid=" FIRST_ID));
    MUST(chdir("root"));
    attach("../kit", "kit", NULL, MS_BIND, NULL);
    MUST(mount(NULL, "kit", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | MS_NODEV, NULL));
    attach("../reports", "reports", NULL, MS_BIND, NULL);
    attach("none", "proc", "proc", MS_RDONLY, "subset=pid");  // the sanitizers read their own maps
    MUST(mkdir("dev", 0755));
    attach("none", "dev/pts", "devpts", 0, "newinstance,ptmxmode=666,max=32");
    MUST(syscall(SYS_pivot_root, ".", "."));
    MUST(umount2(".", MNT_DETACH));
    MUST(chdir("/"));
}

static _Noreturn void become_agent(int unshared, int mapped) {
    char byte;
    MUST(unshare(CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS));
    enter_root();
    MUST(unshare(CLONE_NEWUSER));
    MUST(write(unshared, "", 1));
    MUST(read(mapped, &byte, 1) - 1);
    MUST(setgroups(0, NULL));
    MUST(setgid(0));
    MUST(setuid(0));
    MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
    MUST(setrlimit(RLIMIT_NPROC, &(struct rlimit){128, 128}));
    MUST(setrlimit(RLIMIT_FSIZE, &(struct rlimit){16 << 20, 16 << 20}));
    MUST(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    MUST(mkdir("/etc", 0755));
    put("/etc/passwd", "root:x:0:0::/:/kit/true\nuser:x:1000:1000::/home:/kit/true\n");
    put("/etc/group", "root:x:0:\nuser:x:1000:\nstaff:x:50:user\n");
    personality(ADDR_NO_RANDOMIZE);  // older sanitizers fail under newer kernels' randomness
    MUST(execl("/kit/agent", "agent", NULL));
    _exit(99);
}

int main(int argc, char **argv) {
    int unshared[2], mapped[2], status;
    char byte, path[64];
    MUST(argc - 3);
    MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
    MUST(chdir(argv[1]));
    MUST(dup2(atoi(argv[2]), 3));
    MUST(syscall(SYS_close_range, 4, ~0U, 0));
    MUST(pipe2(unshared, O_CLOEXEC));
    MUST(pipe2(mapped, O_CLOEXEC));
    umask(022);
    MUST(unshare(CLONE_NEWPID));
    pid_t pid;
    MUST(pid = fork());
    close(pid ? unshared[1] : mapped[1]);
    if (!pid) become_agent(unshared[1], mapped[0]);
    close(3);
    MUST(read(unshared[0], &byte, 1) - 1);
    for (const char *kind = "ug"; *kind; kind++) {
        snprintf(path, sizeof path, "/proc/%d/%cid_map", pid, *kind);
        put(path, "0 " FIRST_ID " 65536");
    }
    MUST(write(mapped[1], "", 1));
    MUST(waitpid(pid, &status, 0));
    return 1;  // the agent never ends by itself
}
