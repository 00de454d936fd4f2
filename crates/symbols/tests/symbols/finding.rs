use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use prec_symbols::{Binary, Cache, Finder, Inode, Missing, Origin, Wanted};
use prec_testkit::{NOBODY, Need, Run, Running, Scratch, require};

use crate::{id_of, with_id};

fn two_builds(dir: &Scratch) -> [PathBuf; 2] {
    [("app", "-DVARIANT=1"), ("other", "-DVARIANT=2")]
        .map(|(name, flag)| dir.compile_as(name, "gcc", "report/idle.c", &[flag]))
}

fn ready(command: &mut Command) -> Running {
    let running = command.start();
    running.wait_for("ready");
    running
}

/// Looks for the executable mapping whose name holds `name`, knowing what /proc/PID/maps tells.
fn find_live(process: u32, name: &str) -> (Result<Binary, Missing>, PathBuf) {
    let maps = fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
    let line = maps
        .lines()
        .find(|l| l.contains(name) && l.contains(" r-x"))
        .expect(&maps);
    let fields: Vec<&str> = line.splitn(6, ' ').collect();
    let pair = |field: &str| -> [u64; 2] {
        let (a, b) = field.split_once(['-', ':']).unwrap();
        [a, b].map(|hex| u64::from_str_radix(hex, 16).unwrap())
    };
    let ([start, end], [major, minor]) = (pair(fields[0]), pair(fields[3]).map(|n| n as u32));
    let mut wanted = Wanted::new(Path::new(fields[5].trim_start()));
    wanted.inode = Some(Inode {
        major,
        minor,
        number: fields[4].parse().unwrap(),
        generation: 0,
    });
    wanted.range = Some(start..end);
    wanted.live_pid = Some(process);
    (Finder::new().find(&wanted), wanted.path.to_owned())
}

#[test]
fn another_build_is_refused_and_the_right_one_found_under_symfs() {
    require!(Need::Tool("gcc"));
    let dir = Scratch::new();
    let [app, other] = two_builds(&dir);
    let (wanted, found) = (id_of(&app), Some(id_of(&other)));
    let kept = dir.write(
        dir.join("root").join(app.strip_prefix("/").unwrap()),
        fs::read(&app).unwrap(),
    );
    fs::rename(other, &app).unwrap();
    let request = with_id(&app, wanted);
    assert_eq!(
        Finder::new().find(&request).unwrap_err(),
        Missing::WrongBuild { wanted, found }
    );
    assert_eq!(
        Finder::new()
            .with_symfs(dir.join("root"))
            .find(&request)
            .unwrap()
            .path(),
        kept
    );
}

#[test]
fn without_a_build_id_the_inode_decides() {
    require!(Need::Tool("gcc"));
    let dir = Scratch::new();
    let [app, other] = two_builds(&dir);
    let file = fs::metadata(&app).unwrap();
    let (major, minor) = (rustix::fs::major(file.dev()), rustix::fs::minor(file.dev()));
    let mut wanted = Wanted::new(&app);
    wanted.inode = Some(Inode {
        major,
        minor,
        number: file.ino(),
        generation: 0,
    });
    assert!(Finder::new().find(&wanted).is_ok());
    fs::rename(other, &app).unwrap();
    assert_eq!(Finder::new().find(&wanted).unwrap_err(), Missing::Replaced);
}

#[test]
fn a_replaced_program_and_a_memfd_are_found_through_the_process() {
    require!(Need::Tool("gcc"), Need::Root);
    for user in [0, NOBODY] {
        let dir = Scratch::new();
        let [app, other] = two_builds(&dir);
        let ids = [id_of(&app), id_of(&other)];
        let mut command = if user == 0 {
            dir.command(&app)
        } else {
            dir.command_as_nobody(&app)
        };
        let running = ready(command.arg(&other));
        fs::rename(other, &app).unwrap();
        let pid = running.pid();
        let search = move || {
            // On Linux credentials belong to the thread. Without root, map_files is closed.
            let (uid, gid) = (
                rustix::fs::Uid::from_raw(user),
                rustix::fs::Gid::from_raw(user),
            );
            rustix::thread::set_thread_res_gid(gid, gid, gid).unwrap();
            rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
            ["/app (deleted)", "/memfd:plugin"].map(|name| find_live(pid, name))
        };
        for ((binary, recorded), id) in std::thread::spawn(search)
            .join()
            .unwrap()
            .into_iter()
            .zip(ids)
        {
            let binary = binary.unwrap();
            assert_eq!(
                (binary.build_id(), binary.origin()),
                (Some(id), Origin::Process)
            );
            assert!(!binary.is_at(&recorded) && (id == ids[1] || !binary.is_at(&app)));
        }
    }
}

#[test]
fn a_program_on_a_containers_overlay_is_not_taken_for_the_hosts() {
    require!(Need::Tool("gcc"), Need::Tool("unshare"), Need::Root);
    let dir = Scratch::new();
    let [app, other] = two_builds(&dir);
    dir.write("mount/app", fs::read(other).unwrap());
    let script = "mkdir a b && mount -t tmpfs none a && cp app a && \
        mount -t overlay none -o lowerdir=a:b mount && exec mount/app";
    let running = ready(dir.command("unshare").args(["--mount", "sh", "-c", script]));
    let (binary, recorded) = find_live(running.pid(), "/app");
    let binary = binary.unwrap();
    assert_eq!(binary.build_id(), Some(id_of(&app)));
    assert!(!binary.is_at(&recorded));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn each_word_size_gets_its_own_vdso() {
    require!(Need::Tool("gcc"));
    let dir = Scratch::new();
    let cache = Cache::new(dir.join("cache"));
    for (flag, class) in [("-m32", 1), ("-m64", 2)] {
        let running = ready(&mut dir.command(dir.compile("gcc", "report/idle.c", &[flag])));
        let (vdso, name) = find_live(running.pid(), "[vdso]");
        let vdso = vdso.unwrap();
        assert_eq!(vdso.bytes()[4], class);
        assert!(cache.store(&name, &vdso).unwrap().ends_with("vdso"));
        let mut wanted = with_id(&name, vdso.build_id().unwrap());
        let later = Finder::new().with_cache(cache.clone());
        assert_eq!(later.find(&wanted).unwrap().build_id(), vdso.build_id());
        wanted.build_id = None;
        assert_eq!(later.find(&wanted).unwrap_err(), Missing::NotFound);
    }
}
