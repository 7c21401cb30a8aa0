"""What we add to CRIU's source before building it. None of it changes the format of its images."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from aenv_core.model.errors import SetupError


@dataclass(frozen=True)
class Insertion:
    file: str
    before: str
    """Text that occurs once in the file."""
    code: str


# Closing a mapping's descriptor drops the process's locks on that file, so SQLite would let in a
# second writer. They are taken again once all is mapped.
_LOCKS = (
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

# Only a fork hands on a controlling terminal. So a session's leader makes and takes its terminal
# before it forks, and leaves the master for the process that held it. Then any process of the
# session can open /dev/tty again, as sudo has.
_TERMINALS = (
    Insertion("tty.c", "\tint fdstore_id;\n};", "int *aenv_master; /* its id in the store, + 1 */"),
    Insertion(
        "tty.c",
        "\t\tinfo->ctl_tty = info;",
        """
        if (is_pty(info->driver) && tty_is_master(info)) {
            if (!(info->aenv_master = shmalloc(sizeof(int))))
                return -1;
            *info->aenv_master = 0;
        }
        """,
    ),
    Insertion("tty.c", "\tinfo->tfe = pb_msg(msg, TtyFileEntry);", "info->aenv_master = NULL;"),
    Insertion(
        "tty.c",
        "\tif (info->fdstore_id >= 0)",
        """
        if (info->aenv_master && *info->aenv_master)
            return fdstore_get(*info->aenv_master - 1);
        """,
    ),
    Insertion(
        "tty.c",
        "static int pty_open_ptmx(struct tty_info *info)\n{",
        """
        static int aenv_take(struct tty_info *info)
        {
            int master, slave, failed;

            if (!info->aenv_master || info->tie->sid != vpid(current))
                return 0;
            master = pty_open_ptmx_index(info->reg_d, info, info->tfe->flags);
            if (master < 0)
                return 0; /* its index is out of reach until lower ones are taken */
            failed = unlock_pty(master);
            slave = ioctl(master, _IO('T', 0x41) /* TIOCGPTPEER */, O_RDWR | O_NOCTTY);
            failed |= tty_set_sid(slave) || !(*info->aenv_master = fdstore_add(master) + 1);
            close(slave);
            close(master);
            return failed;
        }

        int aenv_take_terminal(void)
        {
            struct tty_info *head, *other;
            int failed = 0;

            list_for_each_entry(head, &all_ttys, list) {
                failed |= aenv_take(head);
                list_for_each_entry(other, &head->sibling, sibling)
                    failed |= aenv_take(other);
            }
            return failed;
        }
        """,
    ),
    Insertion(
        "cr-restore.c",
        '\tpr_info("Restoring children in our session',
        """
        {
            extern int aenv_take_terminal(void);

            if (aenv_take_terminal())
                return -1;
        }
        """,
    ),
    Insertion(
        "tty.c",
        "\t\tif (d->driver->type != TTY_TYPE__CTTY)",
        """
        if (d->sid && pstree_item_by_real(d->pid_real)->sid == d->sid)
            continue;
        """,
    ),
)

# A deleted file or folder is made again at its old path, which may hold something else by now, or
# lead through a symlink to the host. The root of its mount, under a new name, is always safe.
_DELETED_FILES = (
    Insertion(
        "files-reg.c",
        "\tif (create_ghost(gf, gfe, img))",
        """
        if (lookup_mnt_id(gf->remap.rmnt_id)) {
            char *root = get_relative_path(lookup_mnt_id(gf->remap.rmnt_id)->ns_mountpoint, "/");
            struct timeval now;

            gettimeofday(&now, NULL);
            snprintf(gf->remap.rpath, PATH_MAX, "%s%s.deleted-%x-%lx%lx", root, *root ? "/" : "",
                     rpe->remap_id, (long)now.tv_sec, (long)now.tv_usec);
        }
        """,
    ),
    Insertion(
        "files-reg.c",
        '\t\t} else if (ret < 0) {\n\t\t\tpr_perror("Can\'t link %s -> %s"',
        """
        } else if (ret < 0) {
            static char beside[PATH_MAX];

            snprintf(beside, sizeof(beside), "%s.link", rfi->remap->rpath);
            orig_path = rfi->path;
            rfi->path = beside;
            if (rfi_remap(rfi, &level))
                goto err;
        """,
    ),
    # overlayfs still counts links to a deleted folder of a lower layer.
    Insertion(
        "files-reg.c",
        "\t\t\tret = dump_linked_remap(rpath + 1, plen - 1, parms, lfd, id, nsid, &fallback);",
        """
        if (S_ISDIR(ost->st_mode))
            return dump_ghost_remap(rpath + 1, ost, lfd, id, nsid);
        """,
    ),
)

INSERTIONS = (*_LOCKS, *_TERMINALS, *_DELETED_FILES)


def digest() -> str:
    return hashlib.sha256(repr(INSERTIONS).encode()).hexdigest()[:12]


def apply(tree: Path) -> None:
    for insertion in INSERTIONS:
        path = tree / "criu" / insertion.file
        source = path.read_text() if path.is_file() else ""
        if source.count(insertion.before) != 1:
            raise SetupError(f"aenv's fixes do not fit {insertion.file} of this release of CRIU")
        path.write_text(source.replace(insertion.before, f"{insertion.code}\n{insertion.before}"))
