//! The engine thread, which owns the pool and the model.

use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};

use citric_pool::Pool;

use crate::error::{Error, panic_message};
use crate::fork::Owner;
use crate::step::stepper::Stepper;
use crate::sync::lock;

/// Something to do between two steps.
type Command = Box<dyn FnOnce(&mut Stepper) + Send>;

/// The way to the engine thread. The thread ends when its channel is dropped.
pub(crate) struct Driver {
    /// Never dropped in a forked child, where the channel's locks may be held for ever.
    commands: Mutex<Option<ManuallyDrop<Sender<Command>>>>,
    thread: Mutex<Option<ManuallyDrop<JoinHandle<()>>>>,
    owner: Owner,
}

impl Driver {
    pub fn spawn(pool: Pool, stepper: Stepper) -> Result<Self, Error> {
        let (sender, receiver) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("citric-engine".into())
            .spawn(move || serve(pool, stepper, receiver))
            .map_err(|error| Error::Threads(error.to_string()))?;
        Ok(Self {
            commands: Mutex::new(Some(ManuallyDrop::new(sender))),
            thread: Mutex::new(Some(ManuallyDrop::new(thread))),
            owner: Owner::current(),
        })
    }

    pub fn send(&self, command: impl FnOnce(&mut Stepper) + Send + 'static) -> Result<(), Error> {
        self.owner.check()?;
        let commands = lock(&self.commands);
        let commands = commands.as_ref().ok_or(Error::Closed)?;
        commands.send(Box::new(command)).map_err(|_| Error::Closed)
    }

    /// Returns once the current step is over and the model is freed.
    pub fn close(&self) {
        if self.owner.check().is_err() {
            return;
        }
        drop(lock(&self.commands).take().map(ManuallyDrop::into_inner));
        let mut thread = lock(&self.thread);
        if let Some(thread) = thread.take() {
            // If it died of a panic, its requests have been told so.
            let _ = ManuallyDrop::into_inner(thread).join();
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.close();
    }
}

/// Sleeps on the channel while idle, and stays in one `Pool::run` while there is work. Requests
/// that are left at the end report `Error::Closed` as they drop.
fn serve(pool: Pool, mut stepper: Stepper, mut commands: Receiver<Command>) {
    while let Ok(first) = commands.recv() {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            first(&mut stepper);
            if stepper.scheduler.is_idle() {
                return;
            }
            let (stepper, commands) = (&mut stepper, &mut commands);
            pool.run(move |team| {
                while run_commands(commands, stepper) && !stepper.scheduler.is_idle() {
                    stepper.step(team);
                }
            });
        }));
        if let Err(panic) = outcome {
            stepper.abort(&Error::Panic(panic_message(&*panic).into()));
        }
    }
}

/// Runs the commands that have come. Returns whether the engine is still open.
fn run_commands(commands: &Receiver<Command>, stepper: &mut Stepper) -> bool {
    loop {
        match commands.try_recv() {
            Ok(command) => command(stepper),
            Err(error) => return error == TryRecvError::Empty,
        }
    }
}
