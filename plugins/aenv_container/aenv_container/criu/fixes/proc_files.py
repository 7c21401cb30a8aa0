"""Open files of /proc that do not exist yet, or any more, when CRIU opens files."""

from aenv_container.criu.fixes.insertion import Insertion

# CRIU has a stand-in process hold a dead pid for a moment. A dead thread's file becomes that of
# such a process, and so fails to be read just as it did.
_DEAD_THREADS = (
    Insertion(
        "files-reg.c",
        "int collect_remaps_and_regfiles(void)",
        """
        static int aenv_stand_in(struct reg_file_info *file)
        {
            RemapFilePathEntry dead = REMAP_FILE_PATH_ENTRY__INIT;
            struct pid *thread;
            int pid, tid, rest;

            if (sscanf(file->path, "proc/%d/task/%d%n", &pid, &tid, &rest) != 2 || pid == tid)
                return 0;
            thread = pstree_pid_by_virt(tid);
            if (thread && thread->state == TASK_THREAD)
                return 0;
            dead.remap_id = tid;
            file->path = xsprintf("proc/%d/task/%d%s", tid, tid, file->path + rest);
            return !file->path || collect_remap_dead_process(file, &dead);
        }
        """,
    ),
    Insertion(
        "files-reg.c",
        "static int collect_one_regfile(",
        "static int aenv_stand_in(struct reg_file_info *);",
    ),
    Insertion(
        "files-reg.c",
        '\tpr_info("Collected [%s] ID %#x\\n", rfi->path',
        "if (aenv_stand_in(rfi)) return -1;",
    ),
    # CRIU puts a slash where the name of /proc/PID ends.
    Insertion("files-reg.c", "\t\t\t\t*end = 0;", "if (!*end) end[1] = 0;"),
)

# Threads are made after files are opened. So /proc itself holds the descriptor's place, and the
# file is opened through it once every process has its threads and its descriptors.
_LATE = (
    Insertion(
        "include/restorer.h",
        "\tstruct rlimit64 *rlims;",
        """
        struct aenv_late { int fd, flags; long position; char path[96]; } *aenv_late;
        unsigned int aenv_late_count;
        """,
    ),
    Insertion(
        "files-reg.c",
        "static int open_fe_fd(struct file_desc *fd, int *new_fd)",
        """
        #include "restorer.h"

        static bool aenv_is_late(struct file_desc *desc)
        {
            struct reg_file_info *file = container_of(desc, struct reg_file_info, d);
            struct pid *task;
            int pid, tid, found;

            if (desc->ops->type != FD_TYPES__REG)
                return false;
            if ((found = sscanf(file->path, "proc/%d/task/%d", &pid, &tid)) < 1)
                return false;
            task = pstree_pid_by_virt(found == 2 ? tid : pid);
            return task && (task->state == TASK_THREAD || strstr(file->path, "/fdinfo/"));
        }

        int aenv_list_late(struct task_restore_args *task)
        {
            struct fdinfo_list_entry *each;
            struct reg_file_info *file;
            struct aenv_late *late;

            task->aenv_late = (void *)rst_mem_align_cpos(RM_PRIVATE);
            list_for_each_entry(each, &rsti(current)->fds, ps_list) {
                if (each->fake || !aenv_is_late(each->desc))
                    continue;
                file = container_of(each->desc, struct reg_file_info, d);
                if (!(late = rst_mem_alloc(sizeof(*late), RM_PRIVATE)))
                    return -1;
                *late = (struct aenv_late){ each->fe->fd, file->rfe->flags, file->rfe->pos };
                snprintf(late->path, sizeof(late->path), "%s", file->path + strlen("proc/"));
                task->aenv_late_count++;
            }
            return 0;
        }
        """,
    ),
    Insertion(
        "files-reg.c",
        "\ttmp = open_path(fd, do_open_reg, NULL);",
        """
        if (aenv_is_late(fd)) {
            tmp = mntns_get_root_by_mnt_id(container_of(fd, struct reg_file_info, d)->rfe->mnt_id);
            *new_fd = openat(tmp, "proc", O_RDONLY | O_DIRECTORY);
            return *new_fd < 0 ? -1 : 0;
        }
        """,
    ),
    Insertion(
        "cr-restore.c",
        "\tif (prepare_aios(current, ta))",
        """
        {
            extern int aenv_list_late(struct task_restore_args *);

            if (aenv_list_late(ta))
                return -1;
        }
        """,
    ),
    Insertion(
        "cr-restore.c",
        "\tRST_MEM_FIXUP_PPTR(task_args->rlims);",
        "RST_MEM_FIXUP_PPTR(task_args->aenv_late);",
    ),
    Insertion(
        "pie/restorer.c",
        "\tif (wait_helpers(args) < 0)",
        """
        for (i = 0; i < args->aenv_late_count; i++) {
            struct aenv_late *late = args->aenv_late + i;
            long closes = sys_fcntl(late->fd, F_GETFD, 0);
            long file = sys_openat(late->fd, late->path, late->flags, 0);

            sys_close(late->fd);
            if (file < 0 || sys_fcntl(file, F_DUPFD, late->fd) != late->fd) {
                pr_err("Can't open /proc/%s: %ld\\n", late->path, file);
                goto core_restore_end;
            }
            sys_close(file);
            sys_fcntl(late->fd, F_SETFD, closes);
            sys_lseek(late->fd, late->position, SEEK_SET);
        }
        """,
    ),
)

INSERTIONS = (*_DEAD_THREADS, *_LATE)
