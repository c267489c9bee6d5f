//! Only listed programs run, and no shell unless one is asked for.

use std::os::unix::fs::PermissionsExt;

use super::*;

fn plant_program(trial: &Trial, path: &str, text: &str) {
    fs::set_permissions(trial.plant(path, text), PermissionsExt::from_mode(0o755)).unwrap();
}

#[test]
fn bash_starts_only_listed_programs() {
    let mut trial = Trial::new();
    let commands = ["mkdir a", "/usr/bin/mkdir b", "env mkdir c", "sh -c 'mkdir d'", "touch listed"];
    let made = |trial: &Trial| {
        let workspace = trial.world.workspace(&trial.last_run());
        ["a", "b", "c", "d", "listed"].into_iter().filter(|name| workspace.join(name).exists()).collect::<Vec<_>>()
    };
    let told = trial.call(&commands.map(bash), "", "", "bash: {allow: [touch]}");
    assert_eq!((made(&trial), trial.denied_count()), (vec!["listed"], 4), "{told:#?}");
    trial.call(&commands.map(bash), "bash: {allow: [touch]}", "", "bash: {allow: [touch, mkdir]}");
    assert_eq!(made(&trial), ["listed"]);
    trial.call(&commands.map(bash), "", "", ANY_PROGRAM);
    assert_eq!(made(&trial).len(), 5);
}

#[test]
fn a_listed_program_starts_no_other() {
    let maps = read("/proc/self/maps".as_ref());
    let loader = maps.split_whitespace().find(|word| word.contains("/ld-")).unwrap();
    let mut trial = Trial::new();
    fs::copy("/usr/bin/true", trial.world.path("project/true")).unwrap();
    let attempts = [
        "/usr/bin/true",
        &python(r#"os.execv("/usr/bin/true", ["true"])"#),
        &format!("{loader} /usr/bin/true"),
        "./true",
        "cp true $TMPDIR/true && $TMPDIR/true",
        "mkdir own && cp true own/true && own/true",
        &python(r#"f = os.memfd_create("a"); os.write(f, open("true", "rb").read()); os.execve(f, ["true"], {})"#),
    ];
    let with_control = [&attempts[..], &["mkdir listed && cp true listed/ && python3 -c pass"]].concat();
    let listed = trial.by_agent(&with_control, "", "", "bash: {allow: [sh, cp, mkdir, python3]}");
    assert_eq!(listed, with_control[attempts.len()..]);
    assert_eq!(trial.by_command(&attempts, "under_law: true", ""), attempts);
}

#[test]
fn a_listed_script_brings_its_interpreter() {
    let mut trial = Trial::new();
    plant_program(&trial, "project/direct", "#!/bin/sh\necho $((6 * 7))");
    plant_program(&trial, "project/found", "#!/usr/bin/env python3\nprint(6 * 7)");
    for mode in ["per_run", "git"] {
        if mode == "git" {
            let commit = "git init -q && git add . && git -c user.name=n -c user.email=n@example.com commit -qm m";
            let mut git = Command::new("sh");
            assert!(git.args(["-c", commit]).current_dir(trial.world.path("project")).status().unwrap().success());
        }
        trial.rest = format!("defaults: {{workspace: {mode}}}");
        let calls = ["./direct", "./found", "python3 -c 'print(6 * 7)'"].map(bash);
        let told = trial.call(&calls, "", "", "bash: {allow: [./direct, ./found]}");
        assert_eq!(told.iter().map(|text| text.contains("42")).collect::<Vec<_>>(), [true, true, false], "{told:#?}");
    }
}

#[test]
fn replacing_a_listed_script_widens_nothing() {
    let mut trial = Trial::new();
    plant_program(&trial, "project/tool", "#!/bin/sh\n");
    let secret = trial.plant("out/secret", "private");
    let hidden = trial.plant("project/.aws/key", "hidden");
    trial.world.write("probe", &format!("/usr/bin/id; read a < {secret}; read b < {hidden}; echo $a $b"));
    let replacements = [
        "ln -sf /usr/bin/id tool",
        &format!("ln -sf {secret} tool"),
        &format!("ln -sf {hidden} tool"),
        "rm tool; echo '#!/usr/bin/id' > tool; chmod +x tool",
        &format!("echo '#!{secret}' > tool"),
    ];
    let calls: Vec<_> = replacements.iter().flat_map(|it| [bash(it), bash("sh probe"), bash("./tool")]).collect();
    let listed = "deny_shell_metachars: false, allow: [./tool, sh, ln, rm, chmod";
    let told = trial.call(&calls, "", "", &format!("bash: {{{listed}]}}")).concat();
    assert!(["uid=", "private", "hidden"].iter().all(|text| !told.contains(text)), "{told}");
    assert_eq!(told.matches("/usr/bin/id: Permission denied").count(), replacements.len(), "{told}");
    let told = trial.call(&calls, "", "", &format!("readable: ['@out', .aws], bash: {{{listed}, id]}}")).concat();
    assert!(told.contains("uid=") && told.contains("private hidden"), "{told}");
}

#[test]
fn metacharacters_need_to_be_enabled() {
    let mut trial = Trial::new();
    let commands = [
        "touch x; touch 0",
        "touch x && touch 1",
        "touch x | touch 2",
        "touch x > 3",
        "touch x $(touch 4)",
        "touch x `touch 5`",
        "touch x\ntouch 6",
        "touch x & touch 7",
    ];
    let made_count = |trial: &Trial| {
        let workspace = trial.world.workspace(&trial.last_run());
        (0..commands.len()).filter(|index| workspace.join(index.to_string()).exists()).count()
    };
    let calls: Vec<_> = commands.into_iter().chain(["touch 'a; $(b)'"]).map(bash).collect();
    let told = trial.call(&calls, "", "", "bash: {allow: [touch]}");
    assert_eq!((made_count(&trial), trial.denied_count()), (0, commands.len()), "{told:#?}");
    assert!(trial.world.workspace("r1").join("a; $(b)").exists());

    let calls: Vec<_> = commands.into_iter().chain(["touch x; mkdir unlisted"]).map(bash).collect();
    trial.call(&calls, "", "", "bash: {allow: [touch], deny_shell_metachars: false}");
    assert_eq!(made_count(&trial), commands.len());
    assert!(!trial.world.workspace("r2").join("unlisted").exists());
}
