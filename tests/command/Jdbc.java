import java.math.BigDecimal;
import java.sql.*;
import java.util.ArrayList;
import java.util.Arrays;

/** Uses the server through PostgreSQL's JDBC driver, and prints what it finds for test_clients.py. */
public class Jdbc {
    public static void main(String[] arguments) throws SQLException {
        try (Connection db = DriverManager.getConnection(arguments[0])) {
            write(db);
            read(db);
            fail(db);
            inspect(db.getMetaData());
        }
    }

    static void write(Connection db) throws SQLException {
        db.createStatement().execute("CREATE TABLE items (id BIGINT PRIMARY KEY, name TEXT, price DECIMAL(8, 2),"
            + " sold DATE, seen TIMESTAMP, parts ARRAY<INT>, code BYTES, odd BOOLEAN);"
            + " CREATE INDEX items_name ON items (name);"
            + " CREATE MATERIALIZED VIEW total AS SELECT count(*) AS n FROM items");
        PreparedStatement insert = db.prepareStatement("INSERT INTO items VALUES (?, ?, ?, ?, ?, ?, ?, ?)");
        for (int id = 0; id < 20; id++) {
            insert.setLong(1, id);
            insert.setString(2, id == 0 ? null : "item " + id);
            insert.setBigDecimal(3, new BigDecimal(id + ".25"));
            insert.setDate(4, Date.valueOf("2026-03-01"));
            insert.setTimestamp(5, Timestamp.valueOf(String.format("2026-03-01 12:00:%02d", id)));
            insert.setObject(6, new int[] {id, id + 1});
            insert.setBytes(7, new byte[] {0, (byte) id});
            insert.setBoolean(8, id % 2 == 1);
            insert.addBatch();
        }
        System.out.println("inserted: " + Arrays.stream(insert.executeBatch()).sum());
    }

    static void read(Connection db) throws SQLException {
        // After five runs the driver names the statement, and asks for binary values.
        PreparedStatement select = db.prepareStatement("SELECT * FROM items WHERE id = ?");
        for (int run = 0; run < 8; run++) {
            select.setInt(1, 7);
            ResultSet row = select.executeQuery();
            row.next();
            if (run == 0 || run == 7) {
                System.out.printf("row: %d|%s|%s|%s|%s|%s|%s|%b%n", row.getLong(1), row.getString(2),
                    row.getBigDecimal(3), row.getDate(4), row.getTimestamp(5),
                    Arrays.toString((Object[]) row.getArray(6).getArray()), Arrays.toString(row.getBytes(7)),
                    row.getBoolean(8));
            }
        }
        db.setAutoCommit(false);
        Statement inParts = db.createStatement();
        inParts.setFetchSize(3);
        int count = 0;
        for (ResultSet rows = inParts.executeQuery("SELECT id FROM items"); rows.next();) {
            count++;
        }
        System.out.println("fetched in parts: " + count);
        try (ResultSet changes = inParts.executeQuery("SUBSCRIBE total")) {
            changes.next();
            System.out.println("subscribed: " + changes.getString(1) + changes.getLong(2));
        }
    }

    static void fail(Connection db) throws SQLException {
        Statement statement = db.createStatement();
        statement.execute("INSERT INTO items (id) VALUES (100)");
        printFailure("duplicate", db.prepareStatement("INSERT INTO items (id) VALUES (1)"));
        db.rollback();
        db.setAutoCommit(true);
        print("after rollback", statement.executeQuery("SELECT n FROM total"), "n");

        statement.execute("CREATE TABLE changing AS SELECT 1 AS a");
        PreparedStatement select = db.prepareStatement("SELECT a FROM changing");
        for (int run = 0; run < 8; run++) {
            select.execute();
        }
        statement.execute("DROP TABLE changing; CREATE TABLE changing AS SELECT 'text' AS a");
        printFailure("stale plan", select);
        statement.execute("DROP TABLE changing");

        PreparedStatement subscribe = db.prepareStatement("SUBSCRIBE total");
        subscribe.setQueryTimeout(1);
        printFailure("cancelled", subscribe);
    }

    static void inspect(DatabaseMetaData catalog) throws SQLException {
        String[] kinds = {"TABLE", "MATERIALIZED VIEW"};
        print("tables", catalog.getTables(null, "public", "%", kinds), "TABLE_NAME", "TABLE_TYPE");
        print("columns", catalog.getColumns(null, null, "items", "%"), "COLUMN_NAME", "TYPE_NAME", "IS_NULLABLE");
        print("digits", catalog.getColumns(null, null, "items", "price"), "COLUMN_SIZE", "DECIMAL_DIGITS");
        print("key", catalog.getPrimaryKeys(null, null, "items"), "COLUMN_NAME", "KEY_SEQ");
        print("indexes", catalog.getIndexInfo(null, null, "items", false, false), "INDEX_NAME", "COLUMN_NAME");
        print("schemas", catalog.getSchemas(), "TABLE_SCHEM");
        print("foreign keys", catalog.getImportedKeys(null, null, "items"), "FK_NAME");
        System.out.println("keywords: " + catalog.getSQLKeywords());
    }

    /** Prints some columns of the first three rows. */
    static void print(String label, ResultSet rows, String... columns) throws SQLException {
        ArrayList<String> lines = new ArrayList<>();
        while (lines.size() < 3 && rows.next()) {
            ArrayList<String> cells = new ArrayList<>();
            for (String column : columns) {
                cells.add(rows.getString(column));
            }
            lines.add(String.join(" ", cells));
        }
        System.out.println(label + ": " + String.join(", ", lines));
    }

    static void printFailure(String label, PreparedStatement statement) {
        try {
            statement.execute();
        } catch (SQLException failure) {
            System.out.println(label + ": " + failure.getSQLState());
        }
    }
}
