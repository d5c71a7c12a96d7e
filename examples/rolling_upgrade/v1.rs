#[derive(Debug, PartialEq, Eq, Clone, serde::Deserialize, serde::Serialize)]
pub struct Account {
    pub owner: String,
    pub balance: i32,
}
