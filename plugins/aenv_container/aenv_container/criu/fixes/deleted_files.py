"""Deleted files and folders in use."""

from aenv_container.criu.fixes.insertion import Insertion

# A deleted file or folder is made again at its old path, which may hold something else by now, or
# lead through a symlink to the host. The root of its mount, under a new name, is always safe.
INSERTIONS = (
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
