//! Hands a test over to libFuzzer.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::path::Path;
use std::{env, fs, process};

/// Names the directory of the test's corpus, and then libFuzzer's flags, a line each.
const ARGUMENTS: &str = "SLIPWAY_FUZZ_ARGUMENTS";
/// Names the run's length in CPU seconds, so that a busy host does not shorten it.
const SECONDS: &str = "SLIPWAY_FUZZ_SECONDS";
const MAX_ALLOCATION_BYTES: usize = 256 << 20;

type Test = *mut dyn FnMut(&[u8]);

thread_local!(static TEST: Cell<Option<Test>> = const { Cell::new(None) });

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *mut *mut c_char,
        test: extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

/// libFuzzer's own limit needs a sanitizer, which stable Rust does not have.
struct Limited;

#[global_allocator]
static ALLOCATOR: Limited = Limited;

// SAFETY: each call goes to the system's allocator unchanged, or fails.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > MAX_ALLOCATION_BYTES {
            process::abort();
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got this pointer from the system allocator.
        unsafe { System.dealloc(pointer, layout) }
    }
}

extern "C" fn one_input(start: *const u8, length: usize) -> c_int {
    // SAFETY: libFuzzer lends these bytes, and calls on the thread of `run_if_asked`, which has set
    // a test that lives as long as it runs.
    unsafe { (*TEST.get().expect("a test"))(std::slice::from_raw_parts(start, length)) };
    0
}

/// libFuzzer takes this signal as a request to print its figures and exit.
fn stop_after(seconds: i64) {
    let mut used = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    while used.tv_sec < seconds {
        std::thread::sleep(std::time::Duration::from_secs(1));
        // SAFETY: `used` is a valid `timespec`.
        unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut used) };
    }
    // SAFETY: `raise` touches no memory.
    unsafe { libc::raise(libc::SIGUSR1) };
}

pub fn run_if_asked(seeds: &[Vec<u8>], test: &mut dyn FnMut(&[u8])) {
    let Ok(arguments) = env::var(ARGUMENTS) else { return };
    if let Some(corpus) = arguments.lines().next().map(Path::new).filter(|path| path.is_dir()) {
        for (index, seed) in seeds.iter().enumerate() {
            fs::write(corpus.join(format!("seed-{index}")), seed).expect("a seed is written");
        }
    }
    let seconds = env::var(SECONDS).ok().and_then(|text| text.parse().ok()).expect(SECONDS);
    std::thread::spawn(move || stop_after(seconds));
    // Abort on any panic, even on a thread that nobody joins.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort()
    }));

    let word = |word: &str| CString::new(word).expect("an argument has no zero").into_raw();
    let mut words: Vec<_> = ["fuzzer"].into_iter().chain(arguments.lines()).map(word).collect();
    let mut count = words.len() as c_int;
    let mut first = words.as_mut_ptr();
    // SAFETY: the test and the words outlive the driver, after which the process ends.
    unsafe {
        TEST.set(Some(std::mem::transmute::<&mut dyn FnMut(&[u8]), Test>(test)));
        process::exit(LLVMFuzzerRunDriver(&raw mut count, &raw mut first, one_input))
    }
}
