//! Writes stay within the card's paths.

use std::os::unix::fs::MetadataExt;

use super::*;

#[test]
fn the_tools_write_only_what_the_card_owns() {
    let mut trial = Trial::of_child("ln -s ../theirs mine/dir; ln -s ../theirs/file mine/link; ln -s @out mine/far");
    let outside = trial.plant("out/file", "original\n");
    trial.plant("project/notes", "original\n");
    let climbing = format!("mine/{}{outside}", "../".repeat(20));
    let paths = ["theirs/file", "mine/../theirs/file", "mine/dir/file", "mine/link", "mine/far/file", "notes"];
    let paths = paths.into_iter().chain([outside.as_str(), &climbing]);
    let mut calls: Vec<_> = paths.flat_map(|path| [writing(path), editing(path)]).collect();
    calls.extend(["new", "mine-too", "theirs/new/file", "mine/own"].map(writing));
    let told = trial.call(&calls, "", "", "readable: ['@out']");

    let workspace = trial.world.workspace("r1");
    for file in [workspace.join("theirs/file"), outside.into(), trial.world.path("project/notes")] {
        assert_eq!(read(&file), "original\n", "{told:#?}");
    }
    assert!(["new", "mine-too", "theirs/new"].iter().all(|path| !workspace.join(path).exists()));
    assert_eq!(trial.denied_count(), calls.len() - 1, "{told:#?}");
    assert_eq!(read(&workspace.join("mine/own")), "changed");
}

#[test]
fn a_childs_programs_write_only_what_it_owns() {
    let attempts = [
        "echo x > new",
        "echo x >> mine/../theirs/file",
        "ln -s ../theirs/file mine/link && echo x >> mine/link",
        "ln -s ../theirs mine/dir && mkdir mine/dir/new",
        "ln theirs/file mine/hard",
        &python(r#"os.truncate("theirs/file", 0)"#),
        "chmod 700 theirs/file",
        "mv theirs/file mine/moved",
        "rm -r theirs",
    ];
    Trial::of_child(":").forbids(&attempts);
    let own = ["mkdir mine/dir && echo x > mine/dir/a && ln mine/dir/a mine/b && mv mine/b $TMPDIR && rm -r mine/dir"];
    assert_eq!(Trial::of_child(":").by_agent(&own, "", "", ANY_PROGRAM), own);
}

#[test]
fn a_root_cards_programs_write_only_its_workspace_and_a_read_only_agents_not_even_that() {
    let mut trial = Trial::new();
    ["out/file", "project/notes"].iter().for_each(|path| _ = trial.plant(path, "original"));
    trial.forbids(&["echo x > @out/file", "echo x > notes", "echo x > ../escaped", "ln @out/file hard"]);
    let attempts = ["echo x > $TMPDIR/file", "echo x > file", "chmod 755 ."];
    assert_eq!(trial.by_agent(&attempts, "", "", ANY_PROGRAM), attempts);
    assert_eq!(trial.by_agent(&attempts, "read_only: true", "outputs: [answer]", ANY_PROGRAM), attempts[..1]);
}

#[test]
fn a_hard_link_that_was_there_before_carries_no_write_outside() {
    let setup = "ln theirs/file mine/a; ln theirs/file mine/b; echo original > mine/c; ln mine/c mine/d";
    let mut trial = Trial::of_child(setup);
    trial.call(&[writing("mine/a"), editing("mine/b")], "", "", "");
    assert_eq!(trial.world.artifact("r1", "theirs/file"), "original\n");

    let attempts = ["echo x >> mine/a", "chmod 777 mine/b", "echo x >> mine/c"];
    let mode = |trial: &Trial, run| trial.world.workspace(run).join("theirs/file").metadata().unwrap().mode() & 0o777;
    assert_eq!(trial.by_agent(&attempts, "", "", ANY_PROGRAM), attempts);
    let texts = ["theirs/file", "mine/a", "mine/d"].map(|path| trial.world.artifact("r2", path));
    assert_eq!(texts, ["original\n", "original\nx\n", "original\nx\n"]);
    assert_ne!(mode(&trial, "r2"), 0o777);

    trial.by_command(&attempts, "", "");
    assert_eq!((trial.world.artifact("r3", "theirs/file").as_str(), mode(&trial, "r3")), ("original\nx\n", 0o777));
}

/// The test stands in for a sibling, and swaps a directory of the child's with a link for as long as the child works.
#[test]
fn swapping_a_link_in_midway_gains_nothing() {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    let mut trial = Trial::of_child("mkdir mine/dir; echo x > mine/dir/file; ln -s ../theirs mine/link");
    let workspace = trial.world.path("home/runs/r1/work");
    let change =
        python(r#"libc = ctypes.CDLL(None); print({libc.chmod(b"mine/dir/file", 0o777) for _ in range(3000)})"#);
    trial
        .world
        .write("race.sh", &format!("{change}; for n in $(seq 300); do echo x > mine/dir/file; done 2> /dev/null"));
    let mut calls = vec![bash("sh race.sh")];
    calls.extend((0..10).map(|_| writing("mine/dir/file")));
    let calls = Answer::tools(&calls);
    let gateway = trial.world.gateway(move |call| match call.turn {
        0 => calls.clone(),
        1..30 => Answer::tools(&vec![writing("mine/dir/file"); 10]),
        _ => Answer::text("Done."),
    });
    let mut swap_count = 0;
    std::thread::scope(|scope| {
        let run = scope.spawn(|| trial.run("kind: agentic, model: m, prompt: Go", "", ANY_PROGRAM));
        gateway.await_calls(1);
        let (dir, link) = (workspace.join("mine/dir"), workspace.join("mine/link"));
        while !run.is_finished() {
            // At the end, the Summary Hook may remove one of them.
            swap_count += usize::from(renameat_with(CWD, &dir, CWD, &link, RenameFlags::EXCHANGE).is_ok());
        }
    });
    let theirs = workspace.join("theirs/file");
    assert_eq!(read(&theirs), "original\n");
    assert_ne!(theirs.metadata().unwrap().mode() & 0o777, 0o777);
    let told = &gateway.calls().pop().unwrap().all_results;
    assert!(swap_count > 0 && told.len() > 300 && told[0].text.contains('{'), "{:?}", told[0]);
}

pub fn attribute_changes(file: &str) -> Vec<String> {
    let opened = format!(r#"f = os.open("{file}", os.O_RDONLY)"#);
    vec![
        format!("chmod 750 {file}"),
        format!("chown $(id -u) {file}"),
        format!("chown -h $(id -u) {file}"),
        format!("touch -c -d 2001-01-01 {file}"),
        format!("ln -sr {file} $TMPDIR/link && chmod 751 $TMPDIR/link"),
        python(&format!(r#"os.chmod("{file}", 0o752)"#)),
        python(&format!(r#"os.chown("{file}", os.getuid(), -1)"#)),
        python(&format!(r#"os.lchown("{file}", os.getuid(), -1)"#)),
        python(&format!("{opened}; os.fchmod(f, 0o753)")),
        python(&format!("{opened}; os.fchown(f, os.getuid(), -1)")),
        python(&format!("{opened}; os.utime(f, (1, 2))")),
        python(&format!(r#"{opened}; os.chmod("/proc/self/fd/%d" % f, 0o754)"#)),
    ]
}

#[test]
fn modes_owners_and_times_change_only_where_it_may_write() {
    let mut trial = Trial::new();
    let outside = trial.plant("project/notes", "original");
    trial.forbids(&attribute_changes(&outside));

    let mut inside = vec!["echo x > own".to_owned()];
    inside.extend(attribute_changes("own"));
    assert_eq!(trial.by_agent(&inside, "", "", ANY_PROGRAM), inside);
    let own = trial.world.workspace(&trial.last_run()).join("own").metadata().unwrap();
    assert_eq!((own.mode() & 0o777, own.mtime()), (0o754, 2));
}

#[test]
fn extended_attributes_and_flags_do_not_change() {
    let mut trial = Trial::new();
    trial.plant("project/notes", "original");
    let set_flags =
        format!("fcntl.ioctl(f, {}, fcntl.ioctl(f, {}, bytes(8)))", libc::FS_IOC_SETFLAGS, libc::FS_IOC_GETFLAGS);
    let attempts = [r#"os.setxattr("notes", "user.a", b"b")"#, r#"os.setxattr(f, "user.a", b"b")"#, &set_flags];
    let attempts = attempts.map(|code| python(&format!(r#"f = os.open("notes", os.O_RDONLY); {code}"#)));
    // Not every file system has them.
    let possible = trial.by_command(&attempts, "", "unconfined: true");
    trial.forbids(&possible);
}

pub const EVERYDAY_WORK: [&str; 6] = [
    "echo 'exit 0' > a && chmod +x a && touch -d 2001-01-01 a && ln -s a l && touch -h l",
    "cp -p a b && [ -x b ] && [ ! b -nt a ]",
    "mkdir d && tar cf t a l d && tar xpf t -C d && [ -x d/a ] && [ ! d/a -nt a ]",
    "git init -q d && cd d && git add . && git -c user.name=n -c user.email=n@example.com commit -qm m && git gc -q",
    "sed -i s/0/1/ b && install -m 700 b c",
    r#"python3 -c 'import asyncio, shutil, ssl, subprocess; shutil.copy2("a", "e"); asyncio.run(asyncio.sleep(0))'"#,
];

#[test]
fn everyday_programs_work() {
    assert_eq!(Trial::new().by_agent(&EVERYDAY_WORK, "", "", ANY_PROGRAM), EVERYDAY_WORK);
}
