use flowstore::codec::avro::{Avro, AvroSchema, Compatibility};
use flowstore::codec::{Json, Migration};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::place::{Engine, Place, sql};
use crate::streams::{assert_mentions, next_commit};

on_each_database!(
    older_and_newer_builds_share_a_store,
    an_incompatible_schema_needs_a_migration,
    a_stored_schema_opens_though_it_could_not_be_added_now
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename = "User")]
pub struct V1 {
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename = "User")]
pub struct V2 {
    pub name: String,
    level: i32,
}

fn user(fields: Value) -> Avro {
    Avro::new(AvroSchema::parse([json!({"type": "record", "name": "User", "fields": fields}).to_string()]).unwrap())
}

pub fn v1() -> Avro {
    user(json!([{"name": "name", "type": "string"}]))
}

pub fn v2(level: Value) -> Avro {
    user(json!([{"name": "name", "type": "string"}, {"name": "level", "type": level, "default": 1}]))
}

async fn older_and_newer_builds_share_a_store<DB: Engine>(place: Place<DB>) {
    let (old_db, new_db) = (place.connect().await, place.connect().await);
    let old = old_db.store::<u8, V1>("users").codec(v1()).open().await.unwrap();
    let mut events = old.subscribe();
    old_db.auto_commit().put(&old, &1, V1 { name: "a".into() }).await.unwrap();
    next_commit(&mut events).await;

    let new = new_db.store::<u8, V2>("users").codec(v2("int".into())).open().await.unwrap();
    assert_eq!(*new.get(&1).await.unwrap().unwrap(), V2 { name: "a".into(), level: 1 });
    new_db.auto_commit().put(&new, &2, V2 { name: "b".into(), level: 9 }).await.unwrap();
    assert_eq!(next_commit(&mut events).await, [(2, Some(V1 { name: "b".into() }))]);

    let dated = v2(json!({"type": "int", "logicalType": "date"}));
    assert_mentions(new_db.store::<u8, V2>("users").codec(dated).open().await, &["users", "logical types"]);
    sql(
        &new_db,
        &format!(
            "UPDATE flowstore_entries SET value = {} WHERE key = '1'",
            DB::pick("x'c301010203040506070800'", r"'\xc301010203040506070800'")
        ),
    )
    .await;
    new.invalidate_all();
    assert!(assert_mentions(new.get(&1).await, &["key 1", "0807060504030201"]).is_undecodable());
}

async fn an_incompatible_schema_needs_a_migration<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    let as_json = db.store::<u8, V1>("users").open().await.unwrap();
    db.auto_commit().put(&as_json, &0, V1 { name: "json".into() }).await.unwrap();
    let old = db.store::<u8, V1>("users").codec(v1()).open().await.unwrap();
    db.auto_commit().put(&old, &1, V1 { name: "avro".into() }).await.unwrap();
    assert_mentions(old.get(&0).await, &["key 0", "\"json\""]);

    let strict = || user(json!([{"name": "name", "type": "string"}, {"name": "level", "type": "int"}]));
    assert_mentions(
        db.store::<u8, V2>("users").codec(strict()).open().await,
        &["users", "User.level", "Give it a default"],
    );
    let from_any_v1 = Migration::new(v1(), Json, |old: V1| Ok(old));
    let migrating = Migration::new(strict(), from_any_v1, |old: V1| Ok(V2 { level: 4, name: old.name }));
    let new = db.store::<u8, V2>("users").codec(migrating).open().await.unwrap();
    for (key, name) in [(0, "json"), (1, "avro")] {
        assert_eq!(*new.get(&key).await.unwrap().unwrap(), V2 { name: name.into(), level: 4 });
    }
    db.store::<u8, V1>("users")
        .codec(v1().compatibility(Compatibility::Full))
        .open()
        .await
        .expect("a rollback must still open");
}

async fn a_stored_schema_opens_though_it_could_not_be_added_now<DB: Engine>(place: Place<DB>) {
    let (db, name) = (place.connect().await, uuid::Uuid::max().to_string());
    let old = db.store::<u8, V1>("users").codec(v1()).open().await.unwrap();
    db.auto_commit().put(&old, &1, V1 { name: name.clone() }).await.unwrap();
    let narrowed = || {
        user(json!([{"name": "name", "type": {"type": "string", "logicalType": "uuid"}},
                    {"name": "level", "type": "int", "default": 1}]))
    };
    assert_mentions(db.store::<u8, V2>("users").codec(narrowed()).open().await, &["User.name", "uuid"]);

    db.store::<u8, V2>("users").codec(narrowed().compatibility(Compatibility::Forward)).open().await.unwrap();
    let new = place.connect().await.store::<u8, V2>("users").codec(narrowed()).open().await.unwrap();
    assert_eq!(*new.get(&1).await.unwrap().unwrap(), V2 { name, level: 1 });
}

/// Against a mock of the registry's documented REST API.
#[cfg(feature = "confluent")]
mod registry {
    use std::sync::Arc;

    use axum::extract::{Request, State};
    use axum::http::StatusCode;
    use flowstore::Health;
    use flowstore::codec::avro::SrSettings;
    use flowstore::sqlx::Sqlite;
    use parking_lot::Mutex;

    use super::*;
    use crate::streams::eventually;

    #[derive(Default)]
    struct Registry {
        schemas: Vec<String>,
        /// What something in front of the registry answers instead.
        outage: Option<(StatusCode, Value)>,
        is_read_only: bool,
        requests: usize,
    }

    async fn answer(State(registry): State<Arc<Mutex<Registry>>>, request: Request) -> (StatusCode, axum::Json<Value>) {
        let path = request.uri().path().to_owned();
        let posted: Option<Value> =
            serde_json::from_slice(&axum::body::to_bytes(request.into_body(), 1 << 20).await.unwrap()).ok();
        let registry = &mut *registry.lock();
        registry.requests += 1;
        if let Some((status, body)) = registry.outage.clone() {
            return (status, body.into());
        }
        if registry.is_read_only && posted.is_some() {
            return (
                StatusCode::FORBIDDEN,
                json!({"error_code": 40301, "message": "User is denied operation Write"}).into(),
            );
        }
        let found = match (&path.split('/').collect::<Vec<_>>()[1..], posted) {
            (["subjects", "users-value", "versions"], Some(posted)) => {
                let schema = posted["schema"].as_str().unwrap().to_owned();
                if !registry.schemas.contains(&schema) {
                    registry.schemas.push(schema.clone());
                }
                Some(json!({"id": 1 + registry.schemas.iter().position(|other| *other == schema).unwrap()}))
            }
            (["subjects", "users-value", "versions"], None) => {
                (!registry.schemas.is_empty()).then(|| (1..=registry.schemas.len()).collect())
            }
            (["schemas", "ids", id] | ["subjects", "users-value", "versions", id], None) => {
                let id: usize = id.parse().unwrap();
                registry.schemas.get(id - 1).map(|schema| json!({"id": id, "schema": schema}))
            }
            _ => None,
        };
        found.map_or((StatusCode::NOT_FOUND, json!({"error_code": 40403, "message": "not found"}).into()), |json| {
            (StatusCode::OK, json.into())
        })
    }

    async fn start() -> (Arc<Mutex<Registry>>, SrSettings) {
        let registry = Arc::<Mutex<Registry>>::default();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let settings =
            SrSettings::new_builder(format!("http://{}", listener.local_addr().unwrap())).no_proxy().build().unwrap();
        tokio::spawn(
            axum::serve(listener, axum::Router::new().fallback(answer).with_state(Arc::clone(&registry))).into_future(),
        );
        (registry, settings)
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn credentials_that_only_read_are_enough_for_a_registered_schema() {
        let (registry, settings) = start().await;
        let schema = json!({"type": "record", "name": "User", "fields": [{"name": "name", "type": "string"}]});
        *registry.lock() = Registry { schemas: vec![format!("{schema:#}")], is_read_only: true, ..Registry::default() };
        let place = Sqlite::place();
        let db = place.connect().await;
        for codec in [v1(), user(json!([{"name": "name", "type": "string", "doc": "Only the prose differs."}]))] {
            let users = db.store::<u8, V1>("users").codec(codec.confluent(settings.clone(), "users-value"));
            db.auto_commit().put(&users.open().await.unwrap(), &1, V1 { name: "a".into() }).await.unwrap();
            assert_eq!(place.shell("SELECT hex(value) FROM flowstore_entries"), "00000000010261");
        }
        let unregistered = db.store::<u8, V2>("users").codec(v2("int".into()).confluent(settings, "users-value"));
        assert!(!assert_mentions(unregistered.open().await, &["refused", "denied operation Write"]).is_retryable());
    }

    #[tokio::test]
    async fn a_404_that_is_not_about_a_schema_is_an_outage() {
        use flowstore::codec::{Codec, Stored};

        let (registry, settings) = start().await;
        let codec = v1().confluent(settings, "users-value");
        for body in [json!("no such route"), json!({"error_code": 404, "message": "HTTP 404 Not Found"})] {
            registry.lock().outage = Some((StatusCode::NOT_FOUND, body));
            let decoded = Codec::<V1>::decode(&codec, Stored::new("avro", &[0, 0, 0, 0, 1, 0])).await;
            assert!(assert_mentions(decoded, &["registry", "404"]).is_retryable());
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn look_ups_are_cached_and_an_outage_delays_a_delta_but_never_skips_it() {
        let (registry, settings) = start().await;
        let registered = |codec: Avro| codec.confluent(settings.clone(), "users-value");

        let place = Sqlite::place();
        let (old_db, new_db) = (place.connect().await, place.connect().await);
        let old = old_db.store::<u8, V1>("users").codec(registered(v1())).open().await.unwrap();
        let new = new_db.store::<u8, V2>("users").codec(registered(v2("int".into()))).open().await.unwrap();
        let strict = registered(user(json!([{"name": "other", "type": "int"}])));
        assert_mentions(new_db.store::<u8, V2>("users").codec(strict).open().await, &["User.other"]);
        assert_mentions(
            new_db.store::<u8, V1>("users").codec(v1().confluent(settings.clone(), "../x?")).open().await,
            &["subject"],
        );

        let mut events = old.subscribe();
        registry.lock().outage =
            Some((StatusCode::INTERNAL_SERVER_ERROR, json!({"error_code": 50001, "message": "store error"})));
        new_db.auto_commit().put(&new, &1, V2 { name: "a".into(), level: 2 }).await.unwrap();
        assert_eq!(place.shell("SELECT hex(value) FROM flowstore_entries"), "0000000002026104");
        eventually(async || old.status().health() != Health::Live).await;
        assert!(assert_mentions(old.get(&1).await, &["registry"]).is_retryable());
        registry.lock().outage = None;
        assert_eq!(next_commit(&mut events).await, [(1, Some(V1 { name: "a".into() }))]);

        let requests = registry.lock().requests;
        old.get(&1).await.unwrap();
        assert_eq!(registry.lock().requests, requests);
        place.shell("UPDATE flowstore_entries SET value = x'00000000630000'");
        old.invalidate_all();
        assert!(assert_mentions(old.get(&1).await, &["key 1", "id 99"]).is_undecodable());
    }
}
