//! Picks the commands and the faults, and checks what follows each.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::{Duration, Instant};

use slipway_tests::Run;

use super::fault::Fault;
use super::ledger::Ledger;
use super::users_files;
use super::world::{Guest, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    Up,
    Down,
    Grow,
    Save,
    Restore,
    /// This and the following kinds take minutes with a real guest, so only the mock runs them.
    Merge,
    FirstUp,
    Build,
}

const ALL_WORK: [Work; 8] = [
    Work::Save,
    Work::Restore,
    Work::Up,
    Work::Down,
    Work::Grow,
    Work::Merge,
    Work::Build,
    Work::FirstUp,
];

struct Runner<'a> {
    world: &'a World,
    ledger: Ledger,
    /// What the snapshot must hold, once there is one.
    saved: Option<BTreeSet<u64>>,
    disk_gib: u64,
    is_running: bool,
}

impl Runner<'_> {
    fn up(&mut self) {
        self.world.command("slipway up").text();
        self.ledger.check();
        users_files::check_whole(&self.world.home);
        users_files::check_point_to_slipway(&self.world.home, self.world.guest == Guest::Mock);
        self.is_running = true;
    }

    fn down(&mut self) {
        self.world.command("slipway down").text();
        self.ledger.stop();
        self.world.check_nothing_is_left();
        self.is_running = false;
    }

    /// Brings about the state in which `work` starts, and returns its command line.
    fn prepare(&mut self, work: Work) -> String {
        let home = &self.world.home;
        match work {
            Work::Up if self.is_running => self.down(),
            Work::Up => {}
            Work::Build => drop(fs::remove_dir_all(home.path("spare"))),
            Work::FirstUp => {
                self.world.command("slipway delete --force").text();
                self.world.check_nothing_is_left();
                fs::remove_dir_all(home.path("cache")).unwrap();
                self.ledger = Ledger::new(home.socket("agent.sock"));
                self.saved = None;
            }
            _ => {
                if !self.is_running {
                    self.up();
                }
                self.ledger.keep_writing();
            }
        }
        match work {
            Work::Up | Work::FirstUp => "slipway up".into(),
            Work::Down => "slipway down".into(),
            Work::Grow => {
                self.disk_gib += 1;
                format!("slipway restart --disk {}GiB", self.disk_gib)
            }
            Work::Save => "slipway snapshot save".into(),
            Work::Restore => {
                if self.saved.is_none() {
                    self.saved = Some(self.ledger.synced.clone());
                    self.world.command("slipway snapshot save").text();
                }
                "slipway snapshot restore".into()
            }
            Work::Merge => {
                users_files::write(home);
                fs::remove_dir_all(home.path(".docker/contexts")).unwrap();
                "slipway up".into()
            }
            Work::Build => "env SLIPWAY_CACHE=spare slipway image build".into(),
        }
    }

    /// `run` returns whether the command succeeded.
    fn carry_out(&mut self, work: Work, run: impl FnOnce(&str) -> bool) {
        let line = self.prepare(work);
        let before = self.ledger.synced.clone();
        let has_succeeded = run(&line);
        self.ledger.stop();
        match work {
            Work::Save if has_succeeded => self.saved = Some(before),
            Work::Restore => self.ledger.synced = self.saved.clone().unwrap(),
            Work::Build => drop(self.world.command(&line).text()),
            _ => {}
        }
        self.is_running = work != Work::Down && (work != Work::Build || self.is_running);
        users_files::check_whole(&self.world.home);
    }

    /// Returns whether the file system was checked as the fault had left it.
    fn recover(&mut self, starts_with_down: bool) -> bool {
        let can_check = self.world.guest == Guest::Real && {
            std::thread::sleep(Duration::from_secs(1));
            self.world.processes("").is_empty()
        };
        if can_check {
            self.world.check_file_system();
        }
        if starts_with_down {
            self.down();
        }
        self.up();
        can_check
    }
}

pub fn run(world: &World, count: usize) {
    // Where a delay falls in a command is still up to the host's scheduler.
    let seed = slipway_tests::seed().unwrap_or(1);
    let mut random = fastrand::Rng::with_seed(seed);
    let is_real = world.guest == Guest::Real;
    let ledger = Ledger::new(world.home.socket("agent.sock"));
    let mut runner = Runner { world, ledger, saved: None, disk_gib: 100, is_running: false };
    let mut usual = Vec::new();
    for work in ALL_WORK.into_iter().filter(|work| !is_real || *work < Work::Merge) {
        runner.carry_out(work, |line| {
            let start = Instant::now();
            world.command(line).text();
            usual.push((work, start.elapsed()));
            true
        });
    }
    println!("With the seed {seed}. Without faults: {usual:.0?}");

    let mut struck = BTreeMap::<_, usize>::new();
    let mut checks = 0;
    while struck.values().sum::<usize>() < count {
        let (work, time) = *random.choice(&usual).unwrap();
        let fault = random.choice(Fault::ALL).unwrap();
        let delay = time.mul_f64(random.f64());
        let free_bytes = random.choice([0, 0, 4, 64, 1024]).unwrap() << 10;
        println!("{}: {fault:?} at {delay:.0?} of {work:?}", struck.values().sum::<usize>() + 1);
        let mut has_struck = false;
        runner.carry_out(work, |line| {
            let has_succeeded;
            (has_struck, has_succeeded) = fault.strike(world, line, delay, free_bytes);
            has_succeeded
        });
        if has_struck {
            *struck.entry((work, fault)).or_default() += 1;
            checks += usize::from(runner.recover(!is_real && random.bool()));
        }
    }
    runner.down();
    if is_real {
        world.check_file_system();
        println!("e2fsck found nothing, right after {checks} of the faults and at the end");
    }
    println!("Nothing was lost in {count} faults: {struck:?}");
}
