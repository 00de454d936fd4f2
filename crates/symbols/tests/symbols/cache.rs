use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use prec_symbols::{Cache, Finder, Origin, StoreError, Wanted, kernel_build_id};
use prec_testkit::{Need, Perf, Run, Scratch, require};

use crate::{id_of, with_id};

#[test]
fn perf_names_a_deleted_program_from_our_copy() {
    require!(Need::Tool("gcc"), Need::Perf, Need::Recording);
    let dir = Scratch::new();
    let app = dir.compile("gcc", "report/shares.c", &["-O1", "-pthread"]);
    let record = [
        "record",
        "-e",
        "cpu-clock:u",
        "--no-buildid-cache",
        "--no-bpf-event",
        "--",
    ];
    dir.command("perf").args(record).arg(&app).run().success();
    let binary = Finder::new().find(&Wanted::new(&app)).unwrap();
    assert!(binary.is_at(&app));
    fs::remove_file(&app).unwrap();
    let is_named = |perf: &Perf| {
        dir.samples(perf, "perf.data")
            .iter()
            .any(|s| s.has("heavy"))
    };
    assert!(!is_named(&Perf::installed()));

    let cache = Cache::new(dir.home().join(".debug"));
    cache.store(&app, &binary).unwrap();
    assert!(is_named(&Perf::installed()));
    let found = Finder::new()
        .with_cache(cache)
        .find(&with_id(&app, binary.build_id().unwrap()));
    assert_eq!(found.unwrap().origin(), Origin::Cache);
}

#[test]
fn no_recorded_path_leads_out_of_the_cache() {
    require!(Need::Tool("gcc"));
    let dir = Scratch::new();
    let app = dir.compile("gcc", "report/idle.c", &[]);
    let binary = Finder::new().find(&Wanted::new(&app)).unwrap();
    let (root, outside) = (dir.join("deep/cache"), dir.join("outside"));
    fs::create_dir(&outside).unwrap();
    let long = "/x".repeat(3000);
    for path in [
        "/../../outside/app",
        "../../outside",
        "/link/app",
        "/.build-id/00/app",
        "/",
        "",
        &long,
    ] {
        fs::create_dir_all(&root).unwrap();
        symlink(&outside, root.join("link")).unwrap();
        let copy = Cache::new(&root).store(Path::new(path), &binary).unwrap();
        assert!(
            copy.canonicalize()
                .unwrap()
                .starts_with(root.canonicalize().unwrap()),
            "{path}"
        );
        assert_eq!(id_of(&copy), id_of(&app));
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 0, "{path}");
        fs::remove_dir_all(&root).unwrap();
    }
}

#[test]
fn a_truncated_or_endless_file_is_not_stored() {
    require!(Need::Tool("gcc"));
    let dir = Scratch::new();
    let app = dir.compile("gcc", "report/idle.c", &[]);
    let cache = Cache::new(dir.join("cache"));
    let file = fs::File::options().write(true).open(&app).unwrap();
    let whole = Finder::new().find(&Wanted::new(&app)).unwrap();
    file.set_len(Cache::BUDGET + 1).unwrap();
    let endless = Finder::new().find(&Wanted::new(&app));
    assert!(endless.is_err_and(|it| it.to_string().contains("holes")));
    file.set_len(4096).unwrap();
    assert!(matches!(
        cache.store(&app, &whole),
        Err(StoreError::Damaged)
    ));
    assert!(!cache.root().join(".build-id").exists());
}

#[test]
fn kallsyms_is_copied_once_for_each_boot() {
    require!(Need::Root, Need::File("/sys/kernel/notes"));
    let dir = Scratch::new();
    let cache = Cache::new(dir.join("cache"));
    let copy = cache.store_kallsyms().unwrap();
    let id = kernel_build_id().unwrap();
    assert_eq!(
        copy,
        dir.join(format!("cache/[kernel.kallsyms]/{id}/kallsyms"))
    );
    assert!(fs::read_to_string(&copy).unwrap().contains(" schedule\n"));
    let first = fs::metadata(&copy).unwrap();
    assert_eq!(first.mode() & 0o077, 0, "kernel addresses are secret");

    let inode_after_storing = || fs::metadata(cache.store_kallsyms().unwrap()).unwrap().ino();
    assert_eq!(inode_after_storing(), first.ino());
    fs::write(copy.with_file_name("layout"), "another boot\n").unwrap();
    assert_ne!(inode_after_storing(), first.ino());
}
