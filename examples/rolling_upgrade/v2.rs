#[derive(Debug, PartialEq, Eq, Clone, serde::Deserialize, serde::Serialize)]
pub struct Account {
    pub owner: String,
    pub balance: i32,
    #[serde(default = "default_account_email")]
    pub email: Option<String>,
}

#[inline(always)]
fn default_account_email() -> Option<String> {
    None
}
