/// F
pub struct Fory;
