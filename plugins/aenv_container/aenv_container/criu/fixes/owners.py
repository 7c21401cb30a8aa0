"""The owners of pipes and sockets, which CRIU makes anew as root."""

from aenv_container.criu.fixes.insertion import Insertion

# Only a pipe's owner can open /dev/stdout, and only a socket's owner can share its port.
_INODES = (
    Insertion(
        "../images/fown.proto",
        "\trequired uint32\t\tsignum",
        """
        optional uint32 aenv_uid = 1000;
        optional uint32 aenv_gid = 1001;
        optional uint32 aenv_mode = 1002;
        """,
    ),
    Insertion(
        "files.c",
        "\tp->fown.signum = ret;",
        """
        if (p->fs_type == PIPEFS_MAGIC || p->fs_type == SOCKFS_MAGIC) {
            p->fown.has_aenv_uid = p->fown.has_aenv_gid = p->fown.has_aenv_mode = true;
            p->fown.aenv_uid = userns_uid(p->stat.st_uid);
            p->fown.aenv_gid = userns_gid(p->stat.st_gid);
            if (p->fown.aenv_uid == -1U || p->fown.aenv_gid == -1U) /* the launcher made it */
                p->fown.aenv_uid = p->fown.aenv_gid = 0;
            p->fown.aenv_mode = p->stat.st_mode & 0777;
        }
        """,
    ),
    Insertion(
        "include/files.h",
        "extern int restore_fown(",
        "extern int aenv_own(int fd, FownEntry *), aenv_act_as(FownEntry *);",
    ),
    Insertion(
        "files.c",
        "int restore_fown(int fd, FownEntry *fown)",
        """
        int aenv_own(int fd, FownEntry *owner)
        {
            if (!(owner->aenv_uid || owner->aenv_gid))
                return 0;
            if (!fchown(fd, owner->aenv_uid, owner->aenv_gid))
                return 0;
            pr_perror("Can't give a pipe or socket to its owner");
            return -1;
        }

        /* NULL is root. */
        int aenv_act_as(FownEntry *owner)
        {
            uid_t uid = owner ? owner->aenv_uid : 0;
            gid_t gid = owner ? owner->aenv_gid : 0;

            if (uid == geteuid() && gid == getegid())
                return 0;
            if (!(owner ? setegid(gid) || seteuid(uid) : seteuid(0) || setegid(0)))
                return prctl(PR_SET_DUMPABLE, 1, 0);
            pr_perror("Can't act as a socket's owner");
            return -1;
        }
        """,
    ),
    Insertion("files.c", "\tif (fown->signum) {", "if (aenv_own(fd, fown)) return -1;"),
    # Where the images name no owner, whoever holds the pipe may open it.
    Insertion(
        "pipes.c",
        "\tret = restore_pipe_data(CR_FD_PIPES_DATA, pfd[1]",
        """
        if (fchmod(pfd[0], pi->pe->fown->has_aenv_mode ? pi->pe->fown->aenv_mode : 0666))
            return -1;
        """,
    ),
    Insertion("sk-inet.c", "\tif (ie->v6only) {", "if (aenv_own(sk, ie->fown)) goto err;"),
)

# SO_PEERCRED tells who called listen, connect or socketpair. CRIU makes each connection as a pair,
# which has one user for both ends. That is root only if both were root's.
_PEERS = (
    Insertion(
        "sk-unix.c",
        "\tif (socketpair(PF_UNIX, ui->ue->type, 0, sk) < 0) {",
        """
        if (aenv_act_as((ui->ue->fown->aenv_uid > peer->ue->fown->aenv_uid ? ui : peer)->ue->fown))
            return -1;
        """,
    ),
    Insertion(
        "sk-unix.c", "\tif (sk[0] == fle_peer->fe->fd) {", "if (aenv_act_as(NULL)) return -1;"
    ),
    Insertion(
        "sk-unix.c",
        "\t\tif (listen(sk, ui->ue->backlog) < 0) {",
        "if (aenv_act_as(ui->ue->fown)) return -1;",
    ),
    Insertion("sk-unix.c", "\t\tui->listen = 1;", "if (aenv_act_as(NULL)) return -1;"),
)

INSERTIONS = (*_INODES, *_PEERS)
