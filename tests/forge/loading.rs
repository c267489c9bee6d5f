use super::*;

#[test]
fn mistakes_are_refused_at_load() {
    let scene = Scene::new();
    let forge = |keys: &str| format!("forge: {{kind: github, {keys}}}");
    let agent = "  - {id: a, worker: {kind: agentic, model: m, prompt: p, env: [T=env:GITHUB_TOKEN]}}\n".to_owned();
    let command = "  - {id: a, worker: {command: make, env: [GITHUB_TOKEN]}}\n".to_owned();
    let files = sh("a", "true", "outputs: [a], deliver: {files: [a]}");
    for (stations, rest, said) in [
        (vec![checkout()], "x-forge: none".to_owned(), "this needs a forge"),
        (vec![checkout()], forge("repo: app"), "`owner/name`"),
        (vec![checkout()], forge("repo: a/b, token: ghp_literal"), "a secret does not belong"),
        (vec![checkout()], forge("repo: a/b, app_id: 1"), "`private_key` is missing"),
        (vec![checkout()], forge("repo: a/b, git_url: 'http://example.com'"), "an https URL"),
        (vec![checkout()], "defaults: {workspace: shared}".to_owned(), "`checkout` fills the workspace"),
        (vec![agent], String::new(), "passes GITHUB_TOKEN on to an agent"),
        (vec![checkout(), command], String::new(), "passes GITHUB_TOKEN on to code"),
        (vec![checkout()], "channels: {egress: {type: pull_request, uses: [hitl]}}".to_owned(), "takes only"),
        (vec![files], "channels: {egress: {type: pull_request}}".to_owned(), "cannot hold"),
    ] {
        scene.flow(&stations, &rest);
        scene.world.conduit("validate flow.yaml").exits(2).says(said);
    }
}

#[test]
fn the_manifests_forge_serves_its_flows_and_its_token_file_is_hidden() {
    let mut scene = Scene::new();
    scene.world.write("conduit.yaml", &scene.forge.block("token: $FORGE_TOKEN"));
    scene.world.write_flow("flow.yaml", &[checkout(), work("test -e README.md; ! cat $CONDUIT_FLOW_DIR/token")], "");
    scene.world.conduit("run flow.yaml").exits(1).says("FORGE_TOKEN is not set");
    scene.world.write("token", "wrong\n");
    let path = scene.world.path("project/token");
    scene.world.set_env("FORGE_TOKEN_FILE", path.to_str().unwrap());
    scene.world.conduit("run flow.yaml").exits(1).says("forge_refused");
    scene.world.write("token", &format!("{}\r\n", github::TOKEN));
    scene.world.run().exits(0);
}
