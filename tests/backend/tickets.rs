//! The table that the shield writes and the backend reads.

use rustops::tickets::{Issuer, Tickets};

#[test]
fn only_an_abandoned_ticket_reads_as_abandoned() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!(Tickets::open(file.path()).is_err());
    let issuer = Issuer::create(file.path()).unwrap();
    let table = Tickets::open(file.path()).unwrap();

    let (kept, left) = (issuer.issue().unwrap(), issuer.issue().unwrap());
    left.abandon();
    // More tickets than there are slots come and go meanwhile.
    for _ in 0..100_000 {
        let passing = issuer.issue().unwrap();
        assert!(!table.is_abandoned(passing.number()));
        passing.abandon();
    }
    assert!(table.is_abandoned(left.number()));
    for number in [kept.number(), 0, -1, i64::MIN, i64::MAX] {
        assert!(!table.is_abandoned(number));
    }
}
