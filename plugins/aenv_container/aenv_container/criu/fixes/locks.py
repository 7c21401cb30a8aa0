"""Locks on mapped files."""

from aenv_container.criu.fixes.insertion import Insertion

# Closing a mapping's descriptor drops the process's locks on that file, so SQLite would let in a
# second writer. They are taken again once all is mapped.
INSERTIONS = (
    Insertion(
        "include/restorer.h",
        "\tstruct rlimit64 *rlims;",
        """
        struct aenv_lock { int fd, type; long start, length; } *aenv_locks;
        unsigned int aenv_lock_count;
        """,
    ),
    Insertion(
        "file-lock.c",
        "int prepare_file_locks(",
        """
        #include "restorer.h"
        #include "rst-malloc.h"

        int aenv_list_locks(int pid, struct task_restore_args *task)
        {
            struct file_lock_rst *each;
            struct aenv_lock *lock;

            task->aenv_locks = (void *)rst_mem_align_cpos(RM_PRIVATE);
            list_for_each_entry(each, &file_lock_list, l) {
                FileLockEntry *saved = each->fle;

                if (saved->pid != pid || !(saved->flag & FL_POSIX))
                    continue;
                if (!(lock = rst_mem_alloc(sizeof(*lock), RM_PRIVATE)))
                    return -1;
                *lock = (struct aenv_lock){ saved->fd, saved->type, saved->start, saved->len };
                task->aenv_lock_count++;
            }
            return 0;
        }
        """,
    ),
    Insertion(
        "cr-restore.c",
        "\tif (prepare_aios(current, ta))",
        """
        {
            extern int aenv_list_locks(int, struct task_restore_args *);

            if (aenv_list_locks(pid, ta))
                return -1;
        }
        """,
    ),
    Insertion(
        "cr-restore.c",
        "\tRST_MEM_FIXUP_PPTR(task_args->rlims);",
        "RST_MEM_FIXUP_PPTR(task_args->aenv_locks);",
    ),
    Insertion(
        "pie/restorer.c",
        "\tret = sys_prctl_safe(PR_SET_NAME, (long)args->comm",
        """
        for (i = 0; i < args->aenv_lock_count; i++) {
            struct aenv_lock *lock = args->aenv_locks + i;
            struct flock range = {
                .l_type = lock->type, .l_start = lock->start, .l_len = lock->length
            };

            if (sys_fcntl(lock->fd, F_SETLK, (long)&range))
                goto core_restore_end;
        }
        """,
    ),
)
