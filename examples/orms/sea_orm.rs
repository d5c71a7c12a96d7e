//! A SeaORM service keeps its entities, transactions and migrations. It gains cached reads, and reads its own
//! writes by calling `catch_up` after its commits.

use std::time::Duration;

use flowstore::sqlx::Sqlite;
use sea_orm::{ActiveModelTrait, Set, TransactionTrait};
use sea_orm_migration::prelude::*;
use sea_orm_migration::schema::{boolean, pk_auto, string};

mod user {
    use sea_orm::entity::prelude::*;

    /// The serde derives are all that is added. The entity is then the store's value too.
    #[derive(Clone, Debug, PartialEq, DeriveEntityModel, serde::Serialize, serde::Deserialize)]
    #[sea_orm(table_name = "users")]
    pub struct Model {
        #[sea_orm(primary_key)]
        pub id: i64,
        pub name: String,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

enum Migration {
    CreateUsers,
    AddAdmins,
}

impl MigrationName for Migration {
    fn name(&self) -> &str {
        match self {
            Self::CreateUsers => "m1_create_users",
            Self::AddAdmins => "m2_add_admins",
        }
    }
}

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        match self {
            Self::CreateUsers => {
                manager
                    .create_table(Table::create().table("users").col(pk_auto("id")).col(string("name")).to_owned())
                    .await
            }
            Self::AddAdmins => {
                manager
                    .alter_table(Table::alter().table("users").add_column(boolean("admin").default(false)).to_owned())
                    .await
            }
        }
    }
}

struct Migrator;

impl MigratorTrait for Migrator {
    fn migrations() -> Vec<Box<dyn MigrationTrait>> {
        vec![Box::new(Migration::CreateUsers), Box::new(Migration::AddAdmins)]
    }
}

const PATIENCE: Duration = Duration::from_secs(30);

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let orm =
        sea_orm::Database::connect(format!("sqlite:{}?mode=rwc", folder.path().join("shop.db").display())).await?;
    Migrator::up(&orm, Some(1)).await?;

    // The two share one pool.
    let db = flowstore::Database::<Sqlite>::new(orm.get_sqlite_connection_pool().clone()).await?;
    let users = db.adopt::<i64, user::Model>("users").open().await?;
    let by_name = users.index::<String>("name").open().await?;
    assert_eq!(by_name.get_one("alice").await?, None);

    let tx = orm.begin().await?;
    let alice = user::ActiveModel { name: Set("alice".into()), ..Default::default() }.insert(&tx).await?;
    tx.commit().await?;
    db.catch_up(PATIENCE).await?;
    assert_eq!(by_name.get_one("alice").await?.as_deref(), Some(&alice));
    assert_eq!(users.get(&alice.id).await?.as_deref(), Some(&alice));

    // A migration that has never heard of flowstore, while the caches run.
    Migrator::up(&orm, None).await?;
    let renamed = user::ActiveModel { name: Set("alicia".into()), ..alice.into() }.update(&orm).await?;
    db.catch_up(PATIENCE).await?;
    assert_eq!(by_name.get_one("alice").await?, None);
    assert_eq!(users.get(&renamed.id).await?.as_deref(), Some(&renamed));
    println!("cached after each of SeaORM's commits: {renamed:?}");
    Ok(())
}
