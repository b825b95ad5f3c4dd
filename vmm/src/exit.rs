/// How the guest ended its own run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    PowerOff,
    /// Also a triple fault, and a panic if the kernel is told to reboot after one.
    Reboot,
}
