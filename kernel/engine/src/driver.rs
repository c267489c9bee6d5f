//! The kernel process: connects one run's core to its lock, the clock, signals and workers.

use std::fs;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use conduit_flow::{Flow, WorkspaceMode};
use conduit_store::{
    Allowance, Card, Entry, Home, Journal, Millis, Outcome, ProcessLock, Request, Run, RunId, Store, StoreError, now,
    time_until,
};
use rustix::time::{ClockId, clock_gettime};
use signal_hook::iterator::Signals;

use crate::attach::{Attacher, Attachment, Compiled, Launch, Start};
use crate::board::ROOT;
use crate::control::find_run;
use crate::environment::Environment;
use crate::error::{EngineError, Result, failed_to};
use crate::flusher::Flusher;
use crate::lease::{self, Heartbeat};
use crate::pass::Pass;
use crate::planner::Patience;
use crate::services::Services;
use crate::sighting::dispatch_of;
use crate::site::Site;
use crate::slots::Slots;
use crate::station::{Header, MARKER, Scrutiny, Workshop};
use crate::visit::{Ended, News};

/// How long to wait for a process that has the run's lock but not its lease.
const HANDOVER_MS: Millis = 2_000;

pub(crate) enum Wake {
    Ended(Box<Ended>),
    /// From the agent in this slot.
    News(u32, Box<News>),
    /// The store may hold a request.
    Look,
}

/// Drives one run at a time. Everything here can be set up before it is known which.
pub struct Kernel {
    home: Home,
    store: Store,
    journal: Option<Journal>,
    compiled: Compiled,
    slots: Slots,
    heartbeat: Heartbeat,
    wakes: Receiver<Wake>,
    pub environment: Environment,
    pub services: Services,
    /// Overrides the flow's number of worker slots.
    pub concurrency: Option<u32>,
    pub allowance: Allowance,
    /// Is told of each step.
    pub watcher: Option<Watcher>,
}

type Watcher = Box<dyn FnMut(Progress)>;

pub struct Progress<'a> {
    pub news: &'a [Entry],
    pub working: Vec<&'a Card>,
    pub children: usize,
    pub children_finished: usize,
    pub has_ended: bool,
}

pub enum Driven {
    /// The run as its driver left it.
    To(Run),
    NothingToDo(Run),
    AlreadyApplied(Run),
}

enum Task {
    Drive(Box<Attached>),
    Vacate(Run, Arc<Flow>),
    None(Driven),
}

struct Attached {
    pass: Pass,
    /// Absent for a pass that is being stopped, which must be possible even if its workspace cannot be made.
    site: Option<Site>,
    seeded: bool,
    /// Its last driver let go only to wait for a provider.
    was_waiting: bool,
}

impl Kernel {
    pub fn new(home: Home, services: Services) -> Result<Self> {
        let (waker, wakes) = mpsc::channel();
        let mut signals =
            Signals::new([ProcessLock::WAKE.as_raw()]).map_err(failed_to("listen for signals in", home.path()))?;
        let relay = waker.clone();
        std::thread::spawn(move || signals.forever().try_for_each(|_| relay.send(Wake::Look)));
        Ok(Self {
            store: Store::open(&home)?,
            journal: None,
            compiled: Compiled::default(),
            slots: Slots::new(waker),
            heartbeat: Heartbeat::start(),
            home,
            wakes,
            environment: Environment::default(),
            services,
            concurrency: None,
            allowance: Allowance::default(),
            watcher: None,
        })
    }

    /// Does now what would otherwise delay the next run's first command.
    pub fn warm_up(&mut self) {
        self.slots.make_ready();
    }

    pub fn store(&mut self) -> &mut Store {
        &mut self.store
    }

    pub(crate) fn home(&self) -> &Home {
        &self.home
    }

    pub(crate) fn waker(&self) -> Sender<Wake> {
        self.slots.driver.clone()
    }

    /// Drives the run until it concludes or can go no further. `announced` is called when the outbox has something new.
    pub fn drive(&mut self, id: &RunId, start: &Start, announced: &mut dyn FnMut()) -> Result<Driven> {
        let dir = self.home.run(id);
        if !matches!(start, Start::Launch(_) | Start::Due) {
            self.store.read(|tx| find_run(tx, id))?;
        }
        fs::create_dir_all(dir.path()).map_err(failed_to("create", dir.path()))?;
        let lock = self.lock(id)?;
        // Nothing of an earlier driver's commands may still be running when they are tried again.
        let end_leftovers = || {
            conduit_sandbox::kill_marked(MARKER, &dir.path().to_string_lossy());
            lock.wait_for_sharers().map_err(failed_to("wait for the commands of", dir.path()))
        };
        let Attached { mut pass, mut site, seeded, was_waiting } = match self.attach(id, start)? {
            Task::Drive(attached) => *attached,
            Task::Vacate(run, flow) => {
                return end_leftovers().and_then(|()| self.vacate(&run, &flow)).map(Driven::NothingToDo);
            }
            Task::None(idle) => return Ok(idle),
        };
        let _pulse = self.heartbeat.keep_alive(dir.driver_lock(), &pass);
        if !seeded {
            end_leftovers()?;
        }
        let saved = if seeded { Vec::new() } else { Header::all_in(&dir.replies()) };
        if !saved.is_empty() {
            self.store.write(|tx| pass.book_saved(tx, saved, now()))?;
        }
        let plot = site.as_ref().and_then(|site| Some((site, site.plot.as_ref()?)));
        let tenure = plot.map(|(site, plot)| self.move_in(&mut pass, site, plot)).transpose()?;
        site.take_if(|_| matches!(tenure, Some(None)));
        let workshop = site.map(|site| self.staff(&mut pass, site, start, seeded, was_waiting)).transpose()?;
        self.run_steps(&mut pass, workshop.as_ref(), announced)?;
        if !seeded && matches!(pass.run.outcome, Some(Outcome::Complete | Outcome::Cancelled)) {
            let _ = fs::remove_dir_all(dir.replies());
        }
        Ok(Driven::To(pass.run))
    }

    /// Takes the run from a driver only if that has let its lease expire.
    fn lock(&mut self, id: &RunId) -> Result<ProcessLock> {
        let path = self.home.run(id).driver_lock();
        let gives_up_at = now() + HANDOVER_MS;
        loop {
            if let Some(lock) = ProcessLock::try_acquire(&path)? {
                return Ok(lock);
            }
            match self.store.read(|tx| tx.run_find(id))?.and_then(|run| run.lease_until) {
                _ if now() > gives_up_at => break,
                // The holder has just let go, or is about to attach.
                None => std::thread::sleep(std::time::Duration::from_millis(1)),
                Some(until) if until < now() && ProcessLock::is_overdue(&path) => ProcessLock::evict(&path),
                Some(_) => break,
            }
        }
        Err(EngineError::RunBusy(id.clone()))
    }

    fn attach(&mut self, id: &RunId, start: &Start) -> Result<Task> {
        let Self { home, store, compiled, environment, concurrency, allowance, .. } = self;
        if let Start::Due = start {
            store.read(|tx| compiled.next_for(tx, &find_run(tx, id)?))?;
        }
        store.write(|tx| {
            let now = now();
            let (mut run, flow, seeded) =
                match (Attacher { tx, id, compiled, allowance: *allowance, now }).attach(start)? {
                    Attachment::Drive { run, flow, seeded } => (run, flow, seeded),
                    Attachment::Idle(run) => return Ok(Task::None(Driven::NothingToDo(run))),
                    Attachment::Vacate(mut run, flow) => {
                        run.take_lease(now + lease::term(&flow));
                        tx.run_save(&run)?;
                        return Ok(Task::Vacate(run, flow));
                    }
                    Attachment::AlreadyApplied(run) => return Ok(Task::None(Driven::AlreadyApplied(run))),
                };
            let goes_on = !run.request.is_some_and(Request::stops);
            let had_workspace = flow.tracker().is_some() && run.workspace.as_ref().is_some_and(|path| path.exists());
            let ticket = dispatch_of(tx, &run, &flow)?.issue;
            let site = goes_on.then(|| Site::choose(home, &run, &flow, ticket.as_ref(), environment)).transpose()?;
            if let Some(site) = &site {
                if let (Start::Launch(launch), true, 1) = (start, seeded, run.passes) {
                    check_input_has_room(launch, site)?;
                    if launch.input.is_none() {
                        crate::fitness::check_needs_no_input(&flow, &site.project_root)?;
                    }
                }
                if seeded {
                    crate::fitness::check_inputs(&flow, &site.project_root)?;
                }
                run.workspace = Some(site.workspace.clone());
            }
            run.take_lease(now + lease::term(&flow));
            run.mark_due(now);
            (run.outcome, run.reason) = (None, None);
            let was_waiting = run.release_at.take().is_some();
            let slots = concurrency.unwrap_or(flow.concurrency);
            let patience = if matches!(start, Start::Due) { Patience::SERVED } else { Patience::BY_HAND };
            let mut pass = Pass::open(tx, run, flow, slots, patience, now)?;
            pass.begin_walk(tx, had_workspace, now)?;
            Ok(Task::Drive(Box::new(Attached { pass, site, seeded, was_waiting })))
        })
    }

    fn staff(
        &mut self,
        pass: &mut Pass,
        site: Site,
        start: &Start,
        seeded: bool,
        was_waiting: bool,
    ) -> Result<Arc<Workshop>> {
        let is_private = site.mode != WorkspaceMode::InPlace;
        let mut workshop =
            Workshop::new(&pass.run, pass.flow.clone(), site, self.environment.clone(), self.services.clone())?;
        let rebinds = matches!(start, Start::Resume(Some(_)) | Start::Retry(_, Some(_)));
        if rebinds || (seeded && pass.run.passes > 1) {
            workshop.refresh();
        }
        self.store.read(|tx| workshop.stock(tx))?;
        if pass.flow.uses_forge() {
            let event = workshop.event_head();
            self.store.write(|tx| pass.adopt_event(tx, event))?;
        }
        if !seeded {
            pass.board.note(now(), "resumed", None, "");
            let (asked_at, known) = (now(), pass.board.card(ROOT).walk.as_ref().and_then(|walk| walk.ticket.as_ref()));
            if let Some(ticket) = known.and_then(|known| workshop.ticket_now(&known.id)) {
                self.store.read(|tx| pass.check_against(tx, ticket, asked_at, now()))?;
            }
            // A power failure loses files without trace, and a person who steps in may have changed some.
            let started_at = self.store.read(|tx| tx.pass_get(pass.board.key))?.started_at;
            let undisturbed =
                is_private && matches!(start, Start::Due) && !pass.was_retried && started_at > boot_time();
            if undisturbed && was_waiting {
                return Ok(Arc::new(workshop));
            }
            let flow = Arc::clone(&pass.flow);
            let scrutiny = Scrutiny::new(&flow, pass.board.cards(), undisturbed);
            pass.moves(now())
                .verify(&|checkpoint, station, card| workshop.objection(checkpoint, station, card, &scrutiny));
        }
        Ok(Arc::new(workshop))
    }

    fn run_steps(
        &mut self,
        pass: &mut Pass,
        workshop: Option<&Arc<Workshop>>,
        announced: &mut dyn FnMut(),
    ) -> Result<()> {
        let (mut news, mut reports, mut flusher) = (Vec::new(), Vec::new(), None);
        loop {
            let step = self.store.write(|tx| pass.step(tx, news, reports, now()))?;
            step.leaves.iter().for_each(|leave| _ = leave.send(()));
            for (paid, workshop) in step.paid.into_iter().zip(workshop.into_iter().cycle()) {
                flusher.get_or_insert_with(|| Flusher::start(&self.home, workshop)).flush(paid);
            }
            if step.must_sync {
                // An effect must not outlast the paid results that it was made from.
                flusher = None;
                self.store.sync()?;
            }
            self.tell_watcher(pass, step.let_go);
            // An edge is on record before anything is done because of it. Other entries can wait until work has begun.
            if pass.flow.routing.is_some() {
                self.write_journal(pass);
            }
            if let Some(workshop) = workshop {
                step.visits.into_iter().for_each(|visit| self.slots.assign(workshop, visit));
            }
            if step.interrupt {
                self.slots.interrupt();
            }
            if step.announced {
                announced();
            }
            self.write_journal(pass);
            if step.let_go {
                return Ok(());
            }
            if step.winds_up {
                self.wind_up(pass);
                (news, reports) = (Vec::new(), Vec::new());
                continue;
            }
            let renew_at = self.renew_lease(&pass.run, &pass.flow, Some(pass.driven_since));
            (news, reports) = self.wait(step.wake_at.map_or(renew_at, |at| at.min(renew_at)));
        }
    }

    /// Returns when to call it again, which is also the backstop for a lost wake-up.
    pub(crate) fn renew_lease(&mut self, run: &Run, flow: &Flow, driven_since: Option<Millis>) -> Millis {
        let term = lease::term(flow);
        let due = run.lease_until.unwrap_or_default() - term / 2;
        if due > now() {
            return due;
        }
        let renewed = self.store.write::<_, StoreError>(|tx| {
            let (lease_until, driven_ms) = (Some(now() + term), driven_since.map_or(run.driven_ms, |at| now() - at));
            tx.run_save(&Run { lease_until, driven_ms, ..tx.run_reload(run)? })
        });
        if let Err(error) = renewed {
            tracing::warn!("the lease was not renewed: {error}");
        }
        now() + term / 2
    }

    /// Returns all reports that have arrived, so that they share a commit.
    pub(crate) fn wait(&self, until: Millis) -> (Vec<(u32, News)>, Vec<Ended>) {
        let (first, mut news, mut reports) = (self.wakes.recv_timeout(time_until(until)).ok(), Vec::new(), Vec::new());
        for wake in first.into_iter().chain(self.wakes.try_iter()) {
            match wake {
                Wake::Ended(ended) => reports.push(*ended),
                Wake::News(slot, more) => news.push((slot, *more)),
                Wake::Look => {}
            }
        }
        (news, reports)
    }

    fn tell_watcher(&mut self, Pass { board, .. }: &Pass, has_ended: bool) {
        if let Some(watcher) = &mut self.watcher {
            let working = board.working.iter().map(|position| board.card(*position)).collect();
            let children = board.cards().len() - 1;
            watcher(Progress {
                news: &board.notes,
                working,
                children,
                children_finished: board.finished.min(children),
                has_ended,
            });
        }
    }

    fn write_journal(&mut self, pass: &mut Pass) {
        let notes = std::mem::take(&mut pass.board.notes);
        if notes.is_empty() {
            return;
        }
        let opened = self.journal.take().map_or_else(|| Journal::open(&self.home), Ok);
        if let Err(error) = opened.and_then(|journal| self.journal.insert(journal).append(pass.run.seq, &notes)) {
            tracing::warn!("the journal lost {} entries: {error}", notes.len());
        }
    }
}

pub(crate) fn boot_time() -> Millis {
    now() - clock_gettime(ClockId::Boottime).tv_sec * 1000
}

/// In place, a first pass would overwrite a file that may be somebody's own.
fn check_input_has_room(Launch { flow, input, .. }: &Launch, site: &Site) -> Result<()> {
    let Some((path, input)) = flow.input_path().zip(input.as_ref()).filter(|_| site.mode == WorkspaceMode::InPlace)
    else {
        return Ok(());
    };
    let path = site.workspace.join(path.as_path());
    let size = path.metadata().map_or(0, |found| found.len());
    let is_free = size == 0 || (size == input.len() as u64 && fs::read(&path).is_ok_and(|found| found == *input));
    if is_free { Ok(()) } else { Err(EngineError::InputInTheWay(path)) }
}
