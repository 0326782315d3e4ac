pub fn check(_: &[u8]) {}
