use std::io;
use std::path::{Path, PathBuf};

use conduit_flow::{FlowName, Rejected, RelPath, StationId};
use conduit_sandbox::{Unconfinable, Unenforceable};
use conduit_store::{CardId, EventId, RunId, StoreError};

#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the run's stored flow does not load:\n{0}")]
    StoredFlow(#[from] Rejected),
    #[error(transparent)]
    Unconfinable(#[from] Unconfinable),
    #[error(transparent)]
    Unenforceable(#[from] Unenforceable),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(
        "there is no run named {0}; `conduit status` lists the runs in this home, but for those that retention has removed"
    )]
    UnknownRun(RunId),
    #[error("there is no ask {0}; `conduit status RUN` lists a run's open asks")]
    UnknownAsk(String),
    #[error("{0}")]
    UnclearAnswer(String),
    #[error("flow {0} has never been served from this home")]
    UnknownFlow(FlowName),
    #[error("another process is driving run {0}; `conduit logs {0} -f` follows it")]
    RunBusy(RunId),
    #[error("another run is working in {0}; try again when it has ended")]
    RootBusy(PathBuf),
    #[error(
        "run {0} already exists with another {1}; choose another --run-id, or give a later pass of the same flow --append-pass"
    )]
    RunDiffers(RunId, &'static str),
    #[error("{0} already holds something else, and the run's input would replace it; move it away first")]
    InputInTheWay(PathBuf),
    #[error("commands cannot be allowed to write {path}: {cause}")]
    NotGrantable { path: PathBuf, cause: io::Error },
    #[error("{variable} {problem}; set it to {holds} of provider {provider}")]
    ProviderUnset { variable: String, problem: &'static str, holds: &'static str, provider: String },
    #[error("station {0} reads `{1}`, which is not in the project and which no station writes; correct its `inputs`")]
    MissingInput(StationId, RelPath),
    #[error(
        "station {0} reads the run's input as `{1}`, and none was given; pass `--input FILE` or `--input-inline TEXT`"
    )]
    NoInput(StationId, RelPath),
    #[error("a dollar budget cannot be kept, because {0} has no price; list it under `prices` in conduit.yaml")]
    Unpriced(String),
    #[error(
        "`git-commit` needs a repository at the top of the workspace; set `defaults.workspace` to `git` or `shared`"
    )]
    LinkedWorkspace,
    #[error("`git-commit` needs a repository, and the project root {0} is not the top of one; correct `project_root`")]
    NoRepository(PathBuf),
    #[error(
        "the project root is the home directory {0}, all of which agents could then read; give the flow a directory of its own"
    )]
    RootIsUserHome(PathBuf),
    #[error("{0} cannot be hidden from an agent that works in place; move it, or use `defaults.workspace: git`")]
    CannotHide(PathBuf),
    #[error("`workspace.root` cannot be {0}: {1}")]
    BadWorkspaceRoot(String, String),
    #[error("the workspace {0} belongs to {1}; move it away, or give each flow a `workspace.root` of its own")]
    WorkspaceOwned(PathBuf, String),
    #[error("cannot {doing}: {cause}")]
    Io { doing: String, cause: io::Error },
    #[error("the store would not let card {0} be claimed; `conduit resume` starts again from what is stored")]
    ClaimRefused(CardId),
}

/// A pass, retry or replay that the run's state does not allow.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("run {0} has had no pass yet; `conduit events` shows whether one is on its way")]
    NotStarted(RunId),
    #[error("run {0} has no pass to follow; start it without --append-pass")]
    NoPassToFollow(RunId),
    #[error("pass {1} of run {0} has not concluded; finish it with `conduit resume`, `retry` or `cancel`")]
    NotConcluded(RunId, u32),
    #[error("run {0} has nothing left for another pass: {1}; raise it with --budget-tokens or --budget-usd")]
    BudgetSpent(RunId, String),
    #[error("event {0} was covered by pass {1}, but others given with it are new; name only the new ones")]
    MixedEvents(EventId, u32),
    #[error("pass {0} can no longer be retried, because pass {1} has started")]
    LaterPass(u32, u32),
    #[error("that question was already settled: {0}")]
    AlreadySettled(String),
    #[error("run {0} has no pass {1}")]
    NoSuchPass(RunId, u32),
    #[error("run {0} has been asked to stop, so it cannot be retried; `conduit cancel` ends it at once")]
    Stopping(RunId),
    #[error("event {0} has already been acted on; `conduit retry` goes on with its run, and --again starts afresh")]
    AlreadyCovered(EventId),
    #[error("event {0} only asked for a pass to be cancelled, so there is nothing to run")]
    NothingToReplay(EventId),
    #[error("retention has pruned run {0}, so its last pass cannot be taken up again; start a new pass or a new run")]
    Pruned(RunId),
    #[error("retention has pruned the payload of event {0}; have its sender deliver it again under a new id")]
    PayloadPruned(EventId),
}

pub(crate) type Result<T, E = EngineError> = std::result::Result<T, E>;

/// For `map_err`: `verb` completes "cannot …", and is followed by the path.
pub(crate) fn failed_to(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> EngineError {
    move |cause| EngineError::Io { doing: format!("{verb} {}", path.display()), cause }
}
