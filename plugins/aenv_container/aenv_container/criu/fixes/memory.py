"""Memory protection keys, and large reservations."""

from aenv_container.criu.fixes.insertion import Insertion

# Chromium and Node take keys once, and abort if the kernel later denies knowing them. The parasite
# finds a key by the error that it gives for an address that is not mapped.
_KEYS = (
    Insertion(
        "../images/mm.proto", "\toptional bool thp_disabled", "optional uint32 aenv_keys = 1000;"
    ),
    Insertion(
        "../images/vma.proto", "\t/* file status flags */", "optional uint32 aenv_key = 1000;"
    ),
    Insertion(
        "include/parasite.h",
        "struct parasite_dump_misc {",
        """
        enum { AENV_KEYS = 16, AENV_PKEY_MPROTECT = 329, AENV_PKEY_ALLOC, AENV_PKEY_FREE };

        static inline long aenv_key_call(long call, long first, long second, long third, long key)
        {
        #ifdef __x86_64__
            register long fourth asm("r10") = key;

            asm volatile("syscall" : "+a"(call) : "D"(first), "S"(second), "d"(third), "r"(fourth)
                         : "rcx", "r11", "memory");
            return call;
        #else
            return -1;
        #endif
        }
        """,
    ),
    Insertion("include/parasite.h", "\tint membarrier_registration_mask;", "u32 aenv_keys;"),
    Insertion(
        "pie/parasite.c",
        "\targs->brk = sys_brk(0);",
        """
        args->aenv_keys = 0;
        for (ret = 1; ret < AENV_KEYS; ret++)
            if (aenv_key_call(AENV_PKEY_MPROTECT, 0, 4096, 0, ret) == -ENOMEM)
                args->aenv_keys |= 1 << ret;
        """,
    ),
    Insertion(
        "cr-dump.c",
        "\tmme.mm_brk = misc->brk;",
        "mme.has_aenv_keys = true; mme.aenv_keys = misc->aenv_keys;",
    ),
    Insertion(
        "proc_parse.c",
        '\t\t\tif (!strncmp(str, "VmFlags: ", 9)) {',
        """
        if (!strncmp(str, "ProtectionKey:", 14))
            vma_area->e->has_aenv_key = !!(vma_area->e->aenv_key = atoi(str + 14));
        """,
    ),
    Insertion("pie/restorer.c", '#include "restorer.h"', '#include "parasite.h"'),
    # Images that do not name the keys get them all.
    Insertion(
        "pie/restorer.c",
        "\t/* Shift private vma-s to the left */",
        """
        if (args->mm.aenv_keys || !args->mm.has_aenv_keys) {
            while (aenv_key_call(AENV_PKEY_ALLOC, 0, 0, 0, 0) > 0)
                ;
            for (i = 1; i < AENV_KEYS && args->mm.has_aenv_keys; i++)
                if (!(args->mm.aenv_keys >> i & 1))
                    aenv_key_call(AENV_PKEY_FREE, i, 0, 0, 0);
        }
        """,
    ),
    Insertion(
        "pie/restorer.c",
        "\tret = restore_madv_guard_regions(args);",
        """
        for (i = 0; i < args->vmas_n; i++) {
            vma_entry = args->vmas + i;
            if (!(args->mm.aenv_keys >> vma_entry->aenv_key & 1))
                continue;
            ret = aenv_key_call(AENV_PKEY_MPROTECT, vma_entry->start, vma_entry_len(vma_entry),
                                vma_entry->prot, vma_entry->aenv_key);
            if (ret) {
                pr_err("Can't give memory its protection key: %ld\\n", ret);
                goto core_restore_end;
            }
        }
        """,
    ),
)

# A restore maps writable what a runtime has only reserved, and the kernel refuses to promise more
# than the host has.
_RESERVATIONS = Insertion(
    "mem.c",
    "\t\t\tri->vmas.rst_priv_size += vma_area_len(vma);",
    """
    if (vma_area_len(vma) >= 1UL << 30 && !(vma->e->flags & MAP_HUGETLB))
        vma->e->flags |= MAP_NORESERVE;
    """,
)

INSERTIONS = (*_KEYS, _RESERVATIONS)
