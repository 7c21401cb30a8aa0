"""Controlling terminals."""

from aenv_container.criu.fixes.insertion import Insertion

# Only a fork hands on a controlling terminal. So a session's leader makes and takes its terminal
# before it forks, and leaves the master for the process that held it. Then any process of the
# session can open /dev/tty again, as sudo has.
INSERTIONS = (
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
