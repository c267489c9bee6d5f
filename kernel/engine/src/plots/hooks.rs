//! The driver's part in a ticket's workspace. A hook that a crash cuts short is run again.

use std::fs::{self, File};
use std::sync::Arc;

use conduit_flow::{Flow, Hook, Ticket};
use conduit_sandbox::{Exit, Finished, Job, Keeper};
use conduit_store::{Request, Run, State, now};

use super::plot::{Owner, Plot};
use crate::board::ROOT;
use crate::driver::{Kernel, Wake};
use crate::error::{EngineError, Result, failed_to};
use crate::pass::Pass;
use crate::sighting::dispatch_of;
use crate::site::Site;
use crate::station::{hook_job, last_lines, mask};

/// In the run's directory. Holds the number of the last pass whose `before_run` has succeeded.
const BEGUN_FILE: &str = "begun";

enum Failure {
    Stopped,
    Failed(String),
}

/// What a hook is run for.
struct Occasion<'a> {
    run: &'a Run,
    flow: &'a Flow,
    site: &'a Site,
    ticket: Option<&'a Ticket>,
}

fn ticket_of(pass: &Pass) -> Option<Ticket> {
    pass.board.card(ROOT).walk.as_ref()?.ticket.clone()
}

impl Kernel {
    /// Returns the lock on a workspace that is ready. If there is none, the pass is about to end.
    pub(crate) fn move_in(&mut self, pass: &mut Pass, site: &Site, plot: &Plot) -> Result<Option<File>> {
        let (run, flow, ticket) = (pass.run.clone(), Arc::clone(&pass.flow), ticket_of(pass));
        let owner = Owner {
            flow: run.flow.clone(),
            scope: super::scope(&flow, &self.environment),
            run: run.id.clone(),
            ticket: ticket.as_ref().map(|it| it.id.clone()),
        };
        let occasion = Occasion { run: &run, flow: &flow, site, ticket: ticket.as_ref() };
        let readied = match plot.claim(&owner) {
            Ok(lock) => self.make_ready(pass, plot, &occasion)?.map(|()| lock),
            Err(error @ (EngineError::WorkspaceOwned(..) | EngineError::RootBusy(_))) => {
                Err(Failure::Failed(error.to_string()))
            }
            Err(error) => return Err(error),
        };
        pass.owes_after_run &= plot.is_provisioned() && plot.owner() == Some(owner);
        if let Err(Failure::Failed(reason)) = &readied {
            pass.moves(now()).stop(ROOT, State::Scrapped, reason.clone());
        }
        Ok(readied.ok())
    }

    fn make_ready(&mut self, pass: &mut Pass, plot: &Plot, occasion: &Occasion) -> Result<Result<(), Failure>> {
        let (begun, number) = (occasion.site.dir.path().join(BEGUN_FILE), occasion.run.passes.to_string());
        if !plot.is_provisioned() {
            // Stored first: once the hook has run, nothing shows that the card's work has been lost.
            if pass.board.card(ROOT).state == State::Ready && pass.flow.routing.is_some() {
                pass.start_again(ticket_of(pass), "its workspace is gone".to_owned(), now());
                self.store().write(|tx| tx.run_reload(&pass.run).and_then(|_| pass.board.save(tx)))?;
            }
            fs::write(&begun, "").map_err(failed_to("write", &begun))?;
            if let Err(failure) = self.hook_in_pass(pass, Hook::AfterCreate, occasion) {
                return plot.remove().map(|()| Err(failure));
            }
            plot.mark_provisioned()?;
        }
        if fs::read_to_string(&begun).is_ok_and(|found| found == number) {
            return Ok(Ok(()));
        }
        let ran = self.hook_in_pass(pass, Hook::BeforeRun, occasion);
        ran.as_ref().map_or(Ok(()), |()| fs::write(&begun, number)).map_err(failed_to("write", &begun))?;
        Ok(ran)
    }

    /// Runs `after_run`, which cannot change how the pass ends.
    pub(crate) fn wind_up(&mut self, pass: &mut Pass) {
        pass.owes_after_run = false;
        let (run, flow, ticket) = (pass.run.clone(), Arc::clone(&pass.flow), ticket_of(pass));
        if let Some(site) = self.site_as_left(&run, &flow) {
            let occasion = Occasion { run: &run, flow: &flow, site: &site, ticket: ticket.as_ref() };
            let _ = self.hook_in_pass(pass, Hook::AfterRun, &occasion);
        }
    }

    /// Removes the workspace of a run that is between passes, and lets go of the run.
    pub(crate) fn vacate(&mut self, run: &Run, flow: &Flow) -> Result<Run> {
        let removed = super::owned(run, flow, &self.environment).map(|plot| {
            let _alone = plot.lock()?;
            if let Some(site) = self.site_as_left(run, flow) {
                let ticket = self.store().read(|tx| dispatch_of(tx, run, flow)).ok().and_then(|it| it.issue);
                let _ = self.hook(Hook::BeforeRemove, &Occasion { run, flow, site: &site, ticket: ticket.as_ref() });
            }
            plot.remove()
        });
        let is_gone = removed.transpose().inspect_err(|error| tracing::warn!(run = %run.id, "{error}")).is_ok();
        self.store().write(|tx| {
            let mut run = tx.run_reload(run)?;
            (run.vacates, run.lease_until) = (false, None);
            run.workspace.take_if(|_| is_gone);
            if !run.pass_open && !tx.events_are_waiting(run.seq)? {
                run.due_at = None;
            }
            tx.run_save(&run)?;
            Ok(run)
        })
    }

    fn site_as_left(&self, run: &Run, flow: &Flow) -> Option<Site> {
        super::owned(run, flow, &self.environment).filter(Plot::is_provisioned)?;
        let site = Site::choose(self.home(), run, flow, None, &self.environment);
        site.inspect_err(|error| tracing::warn!(run = %run.id, "no hook can run: {error}")).ok()
    }

    fn hook_in_pass(&mut self, pass: &mut Pass, hook: Hook, occasion: &Occasion) -> Result<(), Failure> {
        let ran = self.hook(hook, occasion);
        let (kind, detail) = match &ran {
            _ if !occasion.flow.provision.scripts.contains_key(&hook) => return ran,
            Ok(()) => ("hook", hook.to_string()),
            Err(Failure::Stopped) => ("hook_failed", format!("`{hook}` was stopped")),
            Err(Failure::Failed(reason)) => ("hook_failed", reason.clone()),
        };
        pass.board.note(now(), kind, None, detail);
        ran
    }

    fn hook(&mut self, hook: Hook, &Occasion { run, flow, site, ticket }: &Occasion) -> Result<(), Failure> {
        let Some(script) = flow.provision.scripts.get(&hook) else { return Ok(()) };
        let job = hook_job(hook, script, run, flow, site, ticket, &self.environment);
        let how = match job.and_then(|job| self.attend(&job, run, flow)) {
            Err(error) => format!("could not be started: {error}"),
            Ok(Finished { exit, last_words, .. }) => {
                let how = match exit {
                    Exit::Code(0) => return Ok(()),
                    Exit::Stopped => return Err(Failure::Stopped),
                    Exit::Code(code) => format!("exited with {code}"),
                    Exit::Signal(signal) => format!("was killed by signal {signal}"),
                    Exit::TimedOut | Exit::Stalled => {
                        format!("timed out after {:?} (`hooks.timeout_ms`)", flow.provision.timeout)
                    }
                    Exit::NotStarted(why) | Exit::Lost(why) => format!("could not be run: {why}"),
                };
                how + &last_lines(&mask(&self.environment, &flow.provision.env, &last_words))
            }
        };
        let reason = format!("the hook `{hook}` {how}");
        tracing::warn!(run = %run.id, "{reason:?}");
        Err(Failure::Failed(reason))
    }

    /// Keeps the lease while the job runs, and stops the job if the run is asked to stop meanwhile.
    fn attend(&mut self, job: &Job, run: &Run, flow: &Flow) -> Result<Finished> {
        let mut keeper = Keeper::start().map_err(failed_to("start a command in", &job.cwd))?;
        let (brake, waker, (sender, ending)) = (keeper.stop_handle(), self.waker(), std::sync::mpsc::channel());
        std::thread::scope(|scope| {
            scope.spawn(move || _ = sender.send(keeper.run(job)).map(|()| waker.send(Wake::Look)));
            loop {
                let stored = self.store().read(|tx| tx.run_reload(run));
                let stored = stored.inspect_err(|_| brake.stop())?;
                if stored.request.is_some_and(Request::stops) && stored.request != run.request {
                    brake.stop();
                }
                let renew_at = self.renew_lease(&stored, flow, None);
                self.wait(renew_at);
                if let Ok(finished) = ending.try_recv() {
                    return Ok(finished);
                }
            }
        })
    }
}
