//! The tables of `pg_catalog` that list what Tailrace does not have, such as policies and triggers. They have no rows.

use super::table::Table;

const fn empty(name: &'static str, columns: &'static str) -> Table {
    Table { schema: "pg_catalog", name, columns, rows: |_| vec![] }
}

pub const TABLES: &[Table] = &[
    empty("pg_attrdef", "oid oid, adrelid oid, adnum int2, adbin text"),
    empty("pg_auth_members", "roleid oid, member oid, grantor oid, admin_option bool"),
    empty(
        "pg_collation",
        "oid oid, collname text, collnamespace oid, collowner oid, collprovider text, collisdeterministic bool,
        collencoding int4, collcollate text, collctype text, colliculocale text, collversion text",
    ),
    empty(
        "pg_depend",
        "classid oid, objid oid, objsubid int4, refclassid oid, refobjid oid, refobjsubid int4, deptype text",
    ),
    empty("pg_description", "objoid oid, classoid oid, objsubid int4, description text"),
    empty("pg_enum", "oid oid, enumtypid oid, enumsortorder float4, enumlabel text"),
    empty(
        "pg_extension",
        "oid oid, extname text, extowner oid, extnamespace oid, extrelocatable bool, extversion text, extconfig _oid,
        extcondition _text",
    ),
    empty(
        "pg_foreign_data_wrapper",
        "oid oid, fdwname text, fdwowner oid, fdwhandler oid, fdwvalidator oid, fdwacl _text, fdwoptions _text",
    ),
    empty(
        "pg_foreign_server",
        "oid oid, srvname text, srvowner oid, srvfdw oid, srvtype text, srvversion text, srvacl _text,
        srvoptions _text",
    ),
    empty("pg_foreign_table", "ftrelid oid, ftserver oid, ftoptions _text"),
    empty("pg_inherits", "inhrelid oid, inhparent oid, inhseqno int4, inhdetachpending bool"),
    empty(
        "pg_language",
        "oid oid, lanname text, lanowner oid, lanispl bool, lanpltrusted bool, lanplcallfoid oid, laninline oid,
        lanvalidator oid, lanacl _text, tableoid oid",
    ),
    empty(
        "pg_opclass",
        "oid oid, opcmethod oid, opcname text, opcnamespace oid, opcowner oid, opcfamily oid, opcintype oid,
        opcdefault bool, opckeytype oid, tableoid oid",
    ),
    empty("pg_opfamily", "oid oid, opfmethod oid, opfname text, opfnamespace oid, opfowner oid, tableoid oid"),
    empty(
        "pg_partitioned_table",
        "partrelid oid, partstrat text, partnatts int2, partdefid oid, partattrs _int2, partclass _oid,
        partcollation _oid, partexprs text",
    ),
    empty(
        "pg_policy",
        "oid oid, polname text, polrelid oid, polcmd text, polpermissive bool, polroles _oid, polqual text,
        polwithcheck text",
    ),
    empty(
        "pg_proc",
        "oid oid, proname text, pronamespace oid, proowner oid, prolang oid, procost float4, prorows float4,
        provariadic oid, prosupport oid, prokind text, prosecdef bool, proleakproof bool, proisstrict bool,
        proretset bool, provolatile text, proparallel text, pronargs int2, pronargdefaults int2, prorettype oid,
        proargtypes _oid, proallargtypes _oid, proargmodes _text, proargnames _text, proargdefaults text,
        protrftypes _oid, prosrc text, probin text, prosqlbody text, proconfig _text, proacl _text",
    ),
    empty(
        "pg_publication",
        "oid oid, pubname text, pubowner oid, puballtables bool, pubinsert bool, pubupdate bool, pubdelete bool,
        pubtruncate bool, pubviaroot bool",
    ),
    empty("pg_publication_namespace", "oid oid, pnpubid oid, pnnspid oid"),
    empty("pg_publication_rel", "oid oid, prpubid oid, prrelid oid, prqual text, prattrs _int2"),
    empty(
        "pg_range",
        "rngtypid oid, rngsubtype oid, rngmultitypid oid, rngcollation oid, rngsubopc oid, rngcanonical oid,
        rngsubdiff oid",
    ),
    empty(
        "pg_rewrite",
        "oid oid, rulename text, ev_class oid, ev_type text, ev_enabled text, is_instead bool, ev_qual text,
        ev_action text, tableoid oid",
    ),
    empty(
        "pg_sequence",
        "seqrelid oid, seqtypid oid, seqstart int8, seqincrement int8, seqmax int8, seqmin int8, seqcache int8,
        seqcycle bool",
    ),
    empty("pg_shdescription", "objoid oid, classoid oid, description text"),
    empty(
        "pg_statistic_ext",
        "oid oid, stxrelid oid, stxname text, stxnamespace oid, stxowner oid, stxstattarget int4, stxkeys _int2,
        stxkind _text, stxexprs text",
    ),
    empty("pg_tablespace", "oid oid, spcname text, spcowner oid, spcacl _text, spcoptions _text"),
    empty(
        "pg_trigger",
        "oid oid, tgrelid oid, tgparentid oid, tgname text, tgfoid oid, tgtype int2, tgenabled text,
        tgisinternal bool, tgconstrrelid oid, tgconstrindid oid, tgconstraint oid, tgdeferrable bool,
        tginitdeferred bool, tgnargs int2, tgattr _int2, tgargs bytea, tgqual text, tgoldtable text,
        tgnewtable text, tableoid oid",
    ),
];
