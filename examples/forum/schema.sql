CREATE TABLE IF NOT EXISTS users (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS posts (
    id INTEGER PRIMARY KEY, author_id INTEGER NOT NULL REFERENCES users, slug TEXT NOT NULL UNIQUE, title TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS comments (
    id INTEGER PRIMARY KEY, post_id INTEGER NOT NULL REFERENCES posts ON DELETE CASCADE,
    author_id INTEGER NOT NULL REFERENCES users, body TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS likes (
    post_id INTEGER REFERENCES posts ON DELETE CASCADE, user_id INTEGER REFERENCES users, PRIMARY KEY (post_id, user_id)
);
CREATE INDEX IF NOT EXISTS posts_by_author ON posts (author_id);
CREATE INDEX IF NOT EXISTS comments_by_post ON comments (post_id);
CREATE INDEX IF NOT EXISTS likes_by_user ON likes (user_id);

INSERT OR IGNORE INTO users VALUES (1, 'alice'), (2, 'bob');
INSERT OR IGNORE INTO posts VALUES (1, 1, 'hello', 'Hello'), (2, 2, 'tea', 'On tea');
INSERT OR IGNORE INTO comments VALUES (1, 1, 2, 'Welcome');
