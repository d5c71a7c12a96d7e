//! SQLite's `OR REPLACE` removes rows, and fires no trigger for them.

use flowstore::sqlx::Sqlite;

use super::{ITEMS, Item, until_qty};
use crate::place::Engine;

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_a_before_trigger_puts_in_the_way_is_followed() {
    let place = Sqlite::place();
    place.shell(&format!(
        "{ITEMS}; CREATE UNIQUE INDEX names ON items (name); INSERT INTO items VALUES (1, 'tea', 1, '');
         CREATE TRIGGER in_the_way BEFORE INSERT ON items BEGIN UPDATE items SET name = NEW.name WHERE id = 1; END"
    ));
    let store = place.connect().await.adopt::<i64, Item>("items").open().await.unwrap();
    until_qty(&store, 1, Some(1)).await;
    place.shell("REPLACE INTO items VALUES (2, 'rum', 2, '')");
    until_qty(&store, 1, None).await;
}
